"""What predictions give a labelling tool, and their sizes in millimetres."""

import csv
import json

import numpy as np
import pytest
from PIL import Image

import towers
from tests import inspection_kit as kit
from tests.region_kit import BRIGHT, DIM, KINDS, Patches, dataset, picture
from towers import UserError
from towers.data.layouts import open_dataset

SIZE = (64, 96)
STAIRS = [(40 + n, 20 + n, 2, 2, BRIGHT) for n in range(0, 30, 2)]
PICTURES = {
    "good/a.png": picture(SIZE, (8, 8, 6, 8, DIM), *STAIRS),
    "defect/a.png": picture(SIZE),
    "corner.bmp": picture(SIZE, (86, 40, 10, 24, DIM), (70, 56, 16, 8, DIM)),
    "faint.png": picture(SIZE, (8, 8, 8, 8, 60)),
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return kit.trained(Patches, tmp_path_factory.mktemp("run"), dataset(SIZE), threshold=0.3)


@pytest.fixture
def new(tmp_path):
    for name, image in PICTURES.items():
        kit.save(tmp_path / "new" / name, image)
    return tmp_path / "new"


def table(path):
    return list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))


@pytest.mark.parametrize("form", ["coco", "labelme"])
def test_the_readers_get_back_every_pixel_and_kind_whatever_the_folders_said(run, new, form):
    (new / "broken.png").write_bytes(b"?")
    (exif := Image.Exif())[0x0112] = 6
    Image.fromarray(np.rot90(PICTURES["corner.bmp"] // 2 * 2 + 1)).save(
        new / "turned.png", exif=exif
    )
    result = towers.predict(run, new, output_dir=new.parent / "out", annotations=form)
    data = open_dataset(result["annotations"], "defect")
    assert data.findings.layout == form and len(result["failed"]) == 1
    expected = {name.replace("/", "_"): image for name, image in PICTURES.items()}
    expected["turned.png"] = PICTURES["corner.bmp"] // 2 * 2 + 1
    assert sorted(data.train.names) == sorted(expected)
    numbers = np.array([0, *(data.kind_names.index(kind) + 1 for kind in KINDS)])
    for index, name in enumerate(data.train.names):
        sample, image = data.train.get(index), expected[name]
        assert np.array_equal(sample["image"][..., 0], image)
        assert np.array_equal(sample["kind_mask"], numbers[(image >= DIM) * 1 + (image >= BRIGHT)])
        assert data.train.labels[index] == (image.max() >= DIM)
    written = [path.read_text() for path in new.parent.glob("out/annotations/*.json")]
    assert any("Model-labelled" in text for text in written) and all(map(json.loads, written))


def test_annotations_are_never_written_among_the_users_own(run, new):
    (own := new.parent / "labelled").mkdir()
    (own / "a.json").write_text("mine")
    before = sorted(new.parent.rglob("*"))
    for folder, words in ((own, "is not empty"), (new / "out", "lies inside")):
        with pytest.raises(UserError, match=words):
            towers.predict(run, new, output_dir=folder, annotations="labelme")
    assert sorted(new.parent.rglob("*")) == before


def test_the_pictures_nearest_to_the_threshold_come_first(run, new):
    towers.predict(run, new, output_dir=new.parent / "out")
    ranked = [row["file"].removeprefix(f"{new}/") for row in table(new.parent / "out/to_label.csv")]
    assert ranked == ["faint.png", "defect/a.png", "corner.bmp", "good/a.png"]


@pytest.mark.parametrize("form", ["savedmodel", "onnx"])
def test_lengths_and_areas_are_in_millimetres_in_tables_loaded_runs_and_exports(run, new, form):
    if form == "onnx":
        pytest.importorskip("tf2onnx")
    towers.predict(run, new / "good/a.png", output_dir=new.parent / "out", pixel_size=0.5)
    rows = table(new.parent / "out/defects.csv")
    towers.export(run, new.parent / "v", pixel_size=0.5, format=form)
    loaded = towers.load(run, pixel_size=0.5), towers.load(new.parent / "v")
    outputs = [each.predict([PICTURES["good/a.png"]]) for each in loaded]
    # The stairs run diagonally over 30 pixels, and the patch has a diagonal of 10.
    for name, wanted in {"length_mm": [15 * 2**0.5, 5], "area_mm2": [15, 12]}.items():
        assert [float(row[name]) for row in rows] == pytest.approx(wanted, rel=2e-3)
        for found in outputs:
            assert found[f"region_{name}"][0, :3] == pytest.approx([*wanted, 0], rel=2e-3)
