"""A run that starts from another, on data that has grown."""

import shutil

import numpy as np
import pytest

import towers
from tests import inspection_kit as kit
from tests.line_kit import SIDE, DarkSpots, part, write_parts
from towers.runs.folder import RunFolder


def splits(run):
    return {row.picture: row.split for row in RunFolder(str(run)).split()}


def by_name(run):
    return {row.sample: row.split for row in RunFolder(str(run)).split()}


@pytest.fixture
def first(tmp_path):
    towers.train(DarkSpots, write_parts(tmp_path / "parts"), model_dir=tmp_path / "a")
    return tmp_path / "a"


def update(first, data="parts", **settings):
    folder = first.parent
    towers.train(DarkSpots, folder / data, model_dir=folder / "b", init_from=first, **settings)
    return folder / "b"


def test_old_pictures_keep_their_splits_under_any_name_and_seed_and_new_ones_train(first, capfd):
    parts = write_parts(first.parent / "parts", 20, first=40)
    (parts / "good/1.png").rename(parts / "good/renamed.png")
    capfd.readouterr()
    old, new = splits(first), splits(second := update(first, seed=7))
    assert set(old.values()) == {"train", "val", "test"}
    assert {key: new[key] for key in old} == old
    assert [split for key, split in new.items() if key not in old] == ["train"] * 20
    assert (
        f"40 pictures keep their splits from {first}. New ones: 20 train." in capfd.readouterr().err
    )
    update(first, seed=7)  # It resumes.
    assert splits(second) == new


def test_a_corrected_label_keeps_its_split_and_a_given_split_holds_for_new_pictures(first):
    parts, old = first.parent / "parts", by_name(first)
    tested = next(name for name, split in old.items() if split == "test" and "good" in name)
    lines = ["image,label,split"]
    for path in sorted(write_parts(parts, 8, first=40).glob("[gd]*/*")):
        name = path.relative_to(parts).as_posix()
        split = "test" if int(path.stem) >= 44 else "train"
        lines.append(f"{name},{int('defect' in name or name == tested)},{split}")
    shutil.rmtree(parts / "masks")
    (parts / "list.csv").write_text("\n".join(lines))
    new = by_name(update(first, "parts/list.csv"))
    assert {name: new[name] for name in old} == old
    assert (new["good/41.png"], new["good/45.png"]) == ("train", "test")


def test_a_new_copy_of_a_test_picture_does_not_train(first):
    parts = first.parent / "parts"
    tested = next(
        name for name, split in by_name(first).items() if split == "test" and "good" in name
    )
    kit.save(parts / "good/again.bmp", kit.load(parts / tested))
    assert by_name(update(first))["good/again.bmp"] == "test"


def test_it_inspects_as_the_first_run_did_unless_told_otherwise_or_on_other_parts(tmp_path):
    roi = kit.save(tmp_path / "roi.png", np.pad(np.full((SIDE - 8,) * 2, 255, np.uint8), 4))
    line = {"roi": roi, "min_area": 3, "pixel_size": 0.1, "false_alarm_rate": 0.1}
    towers.train(DarkSpots, write_parts(tmp_path / "parts"), model_dir=tmp_path / "a", **line)
    roi.unlink()
    kit.save(tmp_path / "parts/good/new.png", part(99)[0])
    run = RunFolder(str(update(tmp_path / "a", target_recall=0.9)))
    stored = run.settings().run
    assert (stored["min_area"], stored["pixel_size"], stored["target_recall"]) == (3, 0.1, 0.9)
    assert "false_alarm_rate" not in stored and run.roi().outside[0].all()

    shutil.rmtree(run.path)
    write_parts(tmp_path / "others", first=200)
    run = RunFolder(str(update(tmp_path / "a", "others")))
    assert not set(line) & set(run.settings().run) and "test" in splits(run.path).values()


@pytest.mark.parametrize("form, lost", [("coco", r"\d.png"), ("labelme", "the mask of defect/")])
def test_corrections_in_another_layout_do_not_displace_the_old_labels(first, form, lost):
    new = write_parts(first.parent / "new", 12, first=100)
    written = towers.predict(first, new, output_dir=first.parent / "out", annotations=form)
    shutil.move(written["annotations"], first.parent / "parts/week2")
    with pytest.raises(towers.UserError, match=f"passes over .*{lost}"):
        update(first)


def test_a_copy_that_contradicts_an_old_label_is_refused(first):
    shutil.copy(first.parent / "parts/good/1.png", first.parent / "parts/defect/again.png")
    with pytest.raises(towers.UserError, match="one picture with two labels"):
        update(first)


def test_the_aim_of_a_calibration_is_taken_over(first):
    towers.calibrate(first, write_parts(first.parent / "new", 12, first=100), target_recall=0.99)
    assert RunFolder(str(update(first))).settings().run["target_recall"] == 0.99
