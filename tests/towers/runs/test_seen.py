"""No test figure comes from pictures that training saw."""

import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest

import towers
from tests import inspection_kit as kit
from tests.line_kit import DarkSpots, part, write_parts
from towers import UserError
from towers.data.adapters.arrays import ArraySource
from towers.data.scan.likeness import details_of, originals
from towers.runs.folder import RunFolder


def splits(run):
    rows = RunFolder(str(run)).split()
    return {s: {r.sample for r in rows if r.split == s} for s in ("train", "val", "test")}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seen")
    return Path(kit.trained(DarkSpots, folder / "run", write_parts(folder / "parts")))


def test_copies_are_told_from_other_parts_that_look_alike():
    def of(images):
        return details_of(ArraySource({"image": np.stack(images)}, [0] * len(images)))

    parts = [part(seed)[0] for seed in range(300)]
    saved = [cv2.imdecode(cv2.imencode(".jpg", x, [1, 75])[1], 0) for x in parts[:20]]
    assert originals(of(saved), of(parts[:200])).tolist() == list(range(20))
    assert (originals(of(parts[200:]), of(parts[:200])) == -1).all()
    noise = np.random.default_rng(0).integers(0, 2, (6, *parts[0].shape), np.uint8)
    assert (originals(of(saved), of([x + n for x in parts[:40] for n in noise])) >= 0).all()
    plain = list(np.random.default_rng(0).normal(120, 2, (300, 96, 96)).astype(np.uint8))
    assert (originals(of(plain[200:]), of(plain[:200])) == -1).all()


@pytest.mark.parametrize(("suffix", "new"), [("jpg", 0), ("bmp", 0), ("png", 1)])
def test_evaluate_leaves_them_out_of_a_copy_unless_asked(run, tmp_path, suffix, new):
    write_parts(tmp_path, 40 + new, suffix=suffix)
    figures, seen = towers.evaluate(run, tmp_path), 40 - len(splits(run)["test"])
    assert figures["samples"] == 40 + new - seen
    assert any(note.startswith(f"Left out {seen} of") for note in figures["notes"])
    assert towers.evaluate(run, tmp_path, split="all")["samples"] == 40 + new


def test_nothing_but_seen_pictures_is_no_test(run, tmp_path):
    for name in splits(run)["train"]:
        kit.save(tmp_path / name, kit.load(run.with_name("parts") / name))
    with pytest.raises(UserError, match=r"saw all .* --split all"):
        towers.evaluate(run, tmp_path)


def test_arrays_are_held_to_the_same(run):
    seeds = [int(Path(name).stem) for name in splits(run)["train"]]

    def scored(seeds):
        images = np.stack([part(seed, seed % 4 == 0)[0] for seed in seeds])
        figures = towers.evaluate(run, (images, np.array([int(n % 4 == 0) for n in seeds])))
        return figures["split"], figures["samples"]

    assert scored([*seeds, 100, 101]) == ("all", 2)
    assert scored(seeds) == ("train", len(seeds))


def test_another_seed_tests_on_nothing_that_its_origins_saw(run, tmp_path):
    parts, first = run.with_name("parts"), splits(run)
    second = splits(kit.trained(DarkSpots, tmp_path / "2", parts, init_from=run, seed=1))
    assert second["test"] and second["test"] <= first["test"]
    assert second["val"] and not second["val"] & first["train"]
    kit.trained(DarkSpots, tmp_path / "2", parts, train_steps=3)  # It resumes on that split.

    other = write_parts(tmp_path / "other", first=500)
    kit.trained(DarkSpots, tmp_path / "3", other, init_from=run)
    assert towers.evaluate(tmp_path / "3", parts)["samples"] == len(first["test"])


def test_the_same_seed_keeps_its_origins_split(run, tmp_path):
    again = kit.trained(DarkSpots, tmp_path / "2", run.with_name("parts"), init_from=run)
    assert splits(again) == splits(run)


def test_a_given_test_split_loses_what_the_origin_saw(run, tmp_path):
    write_parts(tmp_path / "parts/train", 20, first=500)
    write_parts(tmp_path / "parts/test", 40, suffix="jpg")
    second = kit.trained(DarkSpots, tmp_path / "2", tmp_path / "parts", init_from=run)
    stems = [{Path(name).stem for name in splits(each)["test"]} for each in (run, second)]
    assert stems[0] == stems[1]


def test_crossval_tests_only_on_what_the_origin_has_not_seen(run, tmp_path):
    settings = {"folds": 2, "model_dir": tmp_path, "init_from": run, "val_fraction": 0}
    for _ in ("new", "resumed"):
        figures = towers.crossval(DarkSpots, run.with_name("parts"), **settings)
        assert figures["samples"] == len(splits(run)["test"])


def test_crossval_on_arrays_that_the_origin_saw_whole_is_refused(tmp_path):
    rng = np.random.default_rng(0)
    data = rng.integers(0, 256, (20, *kit.SIZE), np.uint8), rng.integers(0, 2, 20)
    origin = kit.trained(kit.Shades, tmp_path / "origin", data)
    with pytest.raises(UserError, match="saw every sample of fold 0"):
        towers.crossval(kit.Shades, data, model_dir=tmp_path / "folds", init_from=origin)


def test_a_damaged_record_stops_a_test(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    (copy / "seen_details.npy").write_bytes((copy / "seen_details.npy").read_bytes()[:200])
    with pytest.raises(UserError, match=r"seen_details\.npy is damaged"):
        towers.evaluate(copy)
