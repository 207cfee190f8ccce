"""A run reads unchanged files as its manifest says, whatever a reader would make of them."""

import json
from pathlib import Path

import numpy as np
import pytest

import towers
from tests import inspection_kit as kit
from tests.data.making import blot, encode, picture, write_folder
from towers.data import layouts
from towers.data.manifest import Manifest

IMAGES = {f"{n}.png": picture(n) for n in range(8)}
SHAPE = {"label": "pit", "points": [[1, 1], [6.5, 2], [4, 8]], "shape_type": "polygon"}
FOLDERS = {
    "masks": IMAGES | {f"{n}_mask.png": encode(blot(n % 3)) for n in range(8)},
    "labelme": IMAGES
    | {f"{n}.json": json.dumps({"imagePath": f"{n}.png", "shapes": [SHAPE]}) for n in (1, 3, 5)},
    "yolo": IMAGES | {f"{n}.txt": f"{n % 2} .5 .5 .4 .4" for n in range(4)},
}


@pytest.fixture
def no_layouts(monkeypatch):
    return lambda: monkeypatch.setattr(layouts, "LAYOUTS", ())


@pytest.mark.parametrize("kind", ["defect", "segmentation"])
@pytest.mark.parametrize("case", FOLDERS)
def test_it_gives_the_same_samples_without_a_layout(case, kind, tmp_path, no_layouts):
    first = layouts.open_dataset(write_folder(tmp_path, FOLDERS[case]), kind)
    no_layouts()
    again = layouts.open_dataset(tmp_path, kind, manifest=Manifest.parse(first.manifest.dump()))
    assert (again.class_names, again.kind_names) == (first.class_names, first.kind_names)
    for name in ("names", "groups", "labels"):
        np.testing.assert_equal(getattr(again.train, name), getattr(first.train, name))
    np.testing.assert_equal(*(list(map(each.train.get, range(8))) for each in (again, first)))


@pytest.mark.parametrize(
    "change", [{f"{n}.txt": "" for n in (1, 4, 5, 6, 7)}, {"5.txt": "0 .5 .5 .4 .4"}]
)
def test_a_changed_or_added_file_is_read(change, tmp_path):
    first = layouts.open_dataset(write_folder(tmp_path, FOLDERS["yolo"]), "defect")
    again = layouts.open_dataset(write_folder(tmp_path, change), "defect", manifest=first.manifest)
    assert np.sum(again.train.labels != first.train.labels) == 1


def test_a_run_scores_and_resumes_by_it_also_after_its_data_has_moved(tmp_path, no_layouts):
    data = write_folder(tmp_path / "parts", FOLDERS["labelme"])
    run = kit.trained(kit.Spots, tmp_path / "run", data)
    before = towers.evaluate(run)
    no_layouts()
    moved = Path(data).rename(tmp_path / "moved")
    assert towers.evaluate(run, moved)["loss"] == before["loss"]
    assert (
        towers.train(kit.Spots, moved, model_dir=run, train_steps=3)["stages"]["train"]["step"] == 3
    )
    Path(run, "data_manifest.json").write_text("{")
    with pytest.raises(towers.UserError, match=r"data_manifest\.json is damaged"):
        towers.evaluate(run)
