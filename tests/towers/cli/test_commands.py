import csv
import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
import tensorflow as tf
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from towers.cli.main import COMMANDS, main
from towers.data.layouts import open_dataset

ROOT = Path(__file__).parents[3]
SMALL = "--set width=2 --set features=4 --train-steps 2 --steps_per_eval 2 --device cpu"
TINY = "--model tests.tiny_models:BatchNormNet --train_steps 2"


@pytest.fixture
def towers(capfd, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    def run(line, status=0):
        found = main(shlex.split(line))
        out, err = capfd.readouterr()
        assert found == status, err
        return (json.loads(out) if "--json" in line else out), err

    return run


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    """Ten parts as KolektorSDD lays them out, of differing sizes that are no multiple of 8."""
    folder, rng = tmp_path_factory.mktemp("data") / "parts", np.random.default_rng(0)
    for part in range(10):
        (folder / f"kos{part}").mkdir(parents=True)
        for view in range(2):
            mask = np.zeros((83 + part, 21), np.uint8)
            mask[30:34] = 255 * view
            stem = folder / f"kos{part}" / f"Part{view}"
            cv2.imwrite(f"{stem}.jpg", rng.integers(0, 99, mask.shape, np.uint8) + mask // 2)
            cv2.imwrite(f"{stem}_label.bmp", mask)
    return folder


def test_both_stages_of_segdecnet_from_files_to_figures(towers, parts):
    train = f"train --data_dir {parts} --image_size 75x20 --batch_size 2 {SMALL}"
    _, err = towers(f"{train} --stage dec", status=2)
    assert f"First run: towers {train} --stage seg" in err
    assert not os.path.exists("runs")

    _, err = towers(f"{train} --stage seg --num_gpus 3 --shards none")
    assert "3 towers on logical CPU devices" in err and "is padded" in err
    figures, err = towers("evaluate --json")
    assert "newest run, runs/segdecnet-parts" in err
    assert figures["average_precision"] == figures["mask_max_average_precision"]
    assert any("mask's maximum" in note for note in figures["notes"])
    run = "runs/segdecnet-parts"
    before = tf.train.load_variable(run, "segment/conv1/weights")

    _, err = towers(f"train --model_dir {run} --stage dec --train_steps 2 --num_gpus 1")
    assert "Resuming" in err
    assert tf.train.load_variable(run, "segment/conv1/weights").tobytes() == before.tobytes()
    one, three = (towers(f"evaluate --json --split all --num_gpus {n}")[0] for n in (1, 3))
    assert one["samples"] == 20 and one["stage"] == "dec" and not one["synthetic"]
    assert three["by_kind"] == one["by_kind"]
    for name in (one.keys() | three.keys()) - {"notes", "by_kind"}:
        assert three[name] == pytest.approx(one[name])

    tags = EventAccumulator(f"{run}/tensorboard/seg").Reload().Tags()
    assert "train/loss" in tags["scalars"] and tags["images"]
    _, err = towers(f"{train} --seed 1", status=2)
    assert "seed: was 0, now 1" in err


def test_saved_settings_repeat_a_run_and_init_from_carries_chosen_scopes(towers):
    towers(f"train {TINY} --model_dir a")
    towers("train --config a/settings.toml --model_dir b")
    a, b = (tf.train.load_variable(run, "head/weights") for run in "ab")
    assert a.tobytes() == b.tobytes()

    _, err = towers(f"train {TINY} --model_dir c --init_from a --stage head --seed 5")
    assert "Loaded from" in err and "body (5 variables)" in err
    name = "body/conv0/weights"
    assert (
        tf.train.load_variable("c", name) == tf.train.load_variable("a", f"average/{name}")
    ).all()
    _, err = towers(f"train {TINY} --model_dir d --init_from a --init_scopes head --stage body")
    assert "Newly initialised: body" in err


def test_new_data_is_scored_whole_with_the_runs_classes(towers):
    rng = np.random.default_rng(0)
    for name, count in (("pets/cat", 6), ("pets/dog", 6), ("pets/fox", 6), ("new/fox", 5)):
        os.makedirs(name)
        for index in range(count):
            cv2.imwrite(f"{name}/{index}.png", rng.integers(0, 256, (20, 20), np.uint8))
    train = "train --model convnet --data_dir pets --train_steps 1 --batch_size 2"
    towers(train)
    figures, _ = towers("evaluate --data_dir new --json")
    assert np.sum(figures["confusion_matrix"], axis=1).tolist() == [0, 0, 5]

    _, err = towers("train --model unet --model_dir runs/convnet-pets", status=2)
    assert "a run of convnet, not unet" in err
    Path("pets/labels.txt").write_text("cat\ndog\nfox\nowl\n")
    assert "class_names" in towers(train, status=2)[1]
    os.rename("pets", "moved")
    assert "no longer at" in towers("evaluate", status=2)[1]


def test_a_model_file_is_found_again_from_another_folder(towers, tmp_path, monkeypatch):
    shutil.copy(ROOT / "tests/tiny_models.py", "my_net.py")
    _, err = towers("train --model my_net.py:BatchNormNet --train_steps 2 --accumulate 2")
    assert "depends on --accumulate" in err
    code = Path("my_net.py").read_text()
    Path("my_net.py").write_text(code.replace('"learning_rate": 0.02', '"learning_rate": 0.5'))
    assert "learning_rate of body as 0.5" in towers("train --model my_net.py:BatchNormNet")[1]
    monkeypatch.chdir(tmp_path.parent)
    figures, _ = towers(f"evaluate --model_dir {tmp_path}/runs/BatchNormNet-drawn --json")
    assert (figures["samples"], figures["split"]) == (5, "test")


def test_crossval_tests_every_sample_once_and_resumes(towers):
    command = f"crossval {TINY} --stage body --folds 2 --json"
    pooled, _ = towers(command)
    folds = pooled["folds"]
    assert pooled["samples"] == sum(fold["samples"] for fold in folds) == 37
    right = sum(fold["accuracy"] * fold["samples"] for fold in folds)
    assert pooled["accuracy"] == pytest.approx(right / 37)
    low, high = pooled["interval_95"]["accuracy"]
    assert low < pooled["accuracy"] < high
    again, err = towers(command)
    assert again == pooled and err.count("Resuming") == 2
    with open(pooled["table"], encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert len({row["sample"] for row in rows}) == 37
    assert sum(row["fold"] == "0" for row in rows) == folds[0]["samples"]
    assert "Give another --model_dir" in towers(command.replace("--json", "--seed 1"), status=2)[1]


def test_a_total_in_a_folds_file_is_refused_before_any_fold_trains(towers, parts):
    groups = sorted(set(open_dataset(str(parts), "defect").train.groups))
    rows = [f"{group},{number % 2}" for number, group in enumerate(groups)]
    Path("folds.csv").write_text("\n".join([*rows, "Total,90"]))
    _, err = towers(f"crossval --data_dir {parts} --folds_file folds.csv", status=2)
    assert "90" in err and not Path("runs").exists()


def test_prepare_writes_records_once(towers, parts):
    command = f"prepare --data-dir {parts} --output_dir records --kind defect"
    assert towers(f"{command} --json")[0]["samples"] == {"train": 20}
    towers(command, status=2)
    assert "--direct-num-workers" in towers(f"{command} --direct-num-workers 2", status=2)[1]


@pytest.mark.parametrize(
    "line, words",
    [
        ("trian", "Did you mean 'train'"),
        ("train --num_gpu 2", "Did you mean '--num_gpus'"),
        ("train --num_gpus 0", "at least 1"),
        ("train --stage sge", "Did you mean 'seg'"),
        ("train --model resnet", "Unknown model"),
        ("train --model missing.py:Net", "no model file"),
        ("train --model missing:Net", "no module 'missing'"),
        ("train --set depth=3", "Unknown option of SegDecNet"),
        ("train --fold 1", "go together"),
        ("train --data_dir nowhere", "'nowhere' does not exist"),
        ("train --config nowhere.toml", "Cannot read nowhere.toml"),
        ("evaluate", "Train first"),
        ("evaluate --model_dir .", "no run folder"),
    ],
)
def test_a_mistake_exits_2_with_its_cause(towers, line, words):
    assert words in towers(line, status=2)[1]


def test_help_and_flag_errors_do_not_import_tensorflow():
    code = f"""
import contextlib, sys
from towers.cli.main import main
for arguments in [[], ["train", "--seed", "x"], *([name, "--help"] for name in {COMMANDS})]:
    with contextlib.suppress(SystemExit):
        main(arguments)
sys.exit("tensorflow" in sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0 and "--num_gpus" in done.stdout
    assert done.stderr == "Error: seed must be a whole number, not 'x'.\n"


def test_a_script_sees_no_line_of_tensorflows():
    variables = {name: value for name, value in os.environ.items() if not name.startswith("TF_")}
    code = [sys.executable, "-c", "from towers import train"]
    done = subprocess.run(code, cwd=ROOT, env=variables, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.real_data
def test_a_short_run_on_kolektor(towers, real_data):
    data = f"--data_dir {real_data}/KolektorSDD.zip --folds_file {real_data}/KolektorSDD-folds.csv"
    towers(f"train {data} --fold 2 --num_gpus 4 --stage seg --image_size 160x64 {SMALL}")
    figures, _ = towers("evaluate --json")
    # Of the fold's 128 images, those of kos26 and kos34 have copies in training.
    assert (figures["samples"], figures["defective"]) == (112, 14)
