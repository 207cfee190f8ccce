"""A run keeps the split and the value range of its files."""

import csv
import json
import shutil
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import towers
from tests.data.making import encode, mask_file, picture, write_folder
from towers.cli.main import main
from towers.errors import UserError
from towers.exporting.saved_model import LoadedModel


class Brightness(towers.Model):
    def tower(self, batch, context):
        weights = tf.compat.v1.get_variable("weights", initializer=[-1.0, 1.0])
        logits = (tf.reduce_mean(batch["image"], [1, 2, 3])[:, None] - 0.5) * weights
        loss = tf.nn.sparse_softmax_cross_entropy_with_logits(batch["label"], logits)
        return towers.Outputs(losses={"loss": loss}, predictions={"logits": logits})


def thermal(seed, warm):
    noise = np.random.default_rng(seed).integers(0, 20, (12, 10))
    return (29_700 + 100 * warm + noise).astype(np.uint16)


def train(**settings):
    settings = {"model_dir": "run", "train_steps": 2, "batch_size": 4} | settings
    return towers.train(Brightness, "parts", **settings)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Fold 0 of a folds file tests the images numbered 0 to 2."""
    root = tmp_path_factory.mktemp("trained")
    names = [
        (f"{name}/{i}.png", i, name == "=warm") for name in ("=warm", "cold") for i in range(9)
    ]
    files = {f"parts/{name}": encode(thermal(i, warm)) for name, i, warm in names}
    write_folder(root, files | {"folds.csv": "".join(f"{n},{i // 3}\n" for n, i, _ in names)})
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        train(folds_file="folds.csv", fold=0, image_size=(6, 5))
    (root / "folds.csv").unlink()
    return root


@pytest.fixture
def moved(trained, tmp_path, monkeypatch):
    shutil.copytree(trained, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def stored(split):
    with open("run/split.csv", encoding="utf-8-sig") as file:
        return [row["sample"] for row in csv.DictReader(file) if row["split"] == split]


def test_a_moved_run_without_its_folds_file_scores_its_fold(moved):
    assert stored("test") == [f"{name}/{i}.png" for name in ("'=warm", "cold") for i in range(3)]
    figures = towers.evaluate("run", "parts", model=Brightness)
    assert (figures["split"], figures["samples"], figures["accuracy"]) == ("test", 6, 0)


def test_resuming_names_the_files_that_changed_and_can_go_on(moved):
    before, (lost, changed) = Path("run/split.csv").read_bytes(), stored("train")[-2:]
    Path("parts", lost).unlink()
    Path("parts", changed).write_bytes(encode(thermal(99, False)))
    with pytest.raises(UserError, match=rf"(?s)missing.*{lost}.*changed: {changed}.*--skip_bad"):
        train(train_steps=3)
    assert train(train_steps=3, skip_bad=True)["stages"]["train"]["step"] == 3
    assert Path("run/split.csv").read_bytes() == before


def test_prediction_and_the_export_use_the_runs_range(moved):
    assert json.loads(Path("run/run.json").read_text())["value_range"] == [29_700, 29_819]
    files = {"a.png": encode(thermal(50, True)), "bytes.png": picture(0)}
    summary = towers.predict("run", write_folder(Path("new"), files), model=Brightness)
    assert "has 8 bits" in summary["failed"][0]["error"]
    raw = cv2.resize(thermal(50, True).astype(np.float32), (5, 6), interpolation=cv2.INTER_AREA)
    with pytest.raises(UserError, match="never rescaled"):
        towers.predict("run", [raw], model=Brightness)
    expected = towers.predict("run", [(raw - 29_700) / 119], model=Brightness)["probabilities"]
    with open(f"{summary['output_dir']}/predictions.csv", encoding="utf-8-sig") as file:
        assert float(next(csv.DictReader(file))["score"]) == pytest.approx(expected.max(), 1e-4)

    export = LoadedModel(Path(towers.export("run", "export", model=Brightness, force=True)["path"]))
    for signature, given in (
        ("tensor", {"image": raw[None, ..., None]}),
        ("serving_default", {"image_bytes": np.array([files["a.png"]], object)}),
    ):
        np.testing.assert_allclose(export.run(signature, given)["probabilities"], expected, 1e-4)
    with pytest.raises(tf.errors.InvalidArgumentError, match="16 bits"):
        export.run("serving_default", {"image_bytes": np.array([files["bytes.png"]], object)})


def test_a_run_of_bytes_and_its_export_refuse_a_thermal_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_folder(Path("parts"), {f"{'ab'[i % 2]}/{i}.png": picture(i) for i in range(6)})
    train()
    Path("new.png").write_bytes(file := encode(thermal(0, True)))
    assert "have 8 bits" in towers.predict("run", "new.png", model=Brightness)["failed"][0]["error"]
    export = LoadedModel(Path(towers.export("run", "export", model=Brightness, force=True)["path"]))
    with pytest.raises(tf.errors.InvalidArgumentError, match="trained on 8"):
        export.run("serving_default", {"image_bytes": np.array([file], object)})


def parts(root):
    files = {f"{('good', 'defect')[i < 3]}/{i}.png": picture(i) for i in range(9)}
    return write_folder(root, files | {"masks/0.png": mask_file(), "good/copy.png": picture(8)})


def test_towers_data_describes_the_data_without_tensorflow(tmp_path):
    code = (
        "import sys; from towers.cli.main import main; data, out = sys.argv[1:]\n"
        "main(['data', '--data_dir', data, '--preview', out + '.png', '--json'])\n"
        "main(['prepare', '--data_dir', data, '--output_dir', out, '--json'])\n"
        "assert 'tensorflow' not in sys.modules"
    )
    command = [sys.executable, "-c", code, parts(tmp_path / "d"), tmp_path / "out"]
    lines = subprocess.run(command, check=True, capture_output=True).stdout.splitlines()
    facts, manifest = map(json.loads, lines)
    assert (facts["layout"], facts["classes"]) == ("good_defect", ["good", "defect"])
    assert sum(split["by_class"]["defect"] for split in facts["splits"].values()) == 3
    assert facts["splits"]["train"]["masks"] == 1
    assert facts["duplicates"] == [["good/8.png", "good/copy.png"]]
    assert facts["defects"]["area"]["most"] == 20
    sheet = np.asarray(Image.open(tmp_path / "out.png")).astype(int)
    assert sheet.shape[1] > 800 and np.any(sheet[..., 0] - sheet[..., 2] > 200)
    assert manifest["samples"] == {"train": 10}


def test_towers_data_shows_all_the_rest_beside_a_bad_file(tmp_path, capsys):
    root = parts(tmp_path / "d")
    Path(root, "good/4.png").write_bytes(b"?")
    assert main(["data", "--data_dir", root]) == 2
    out, err = capsys.readouterr()
    assert "class defect" in out and "good/4.png: not an image" in err
    assert main(["data", "--data_dir", root, "--skip_bad", "--value_range", "-5:200"]) == 0
    assert "Values from -5 to 200" in capsys.readouterr().out
    assert main(["data", "--data_dir", root, "--preview", f"{root}/good/5.png"]) == 2
    assert Path(root, "good/5.png").read_bytes() == picture(5)
