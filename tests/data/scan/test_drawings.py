"""Shapes that hide one another, leave their image, or could lie either way up."""

import json

import numpy as np
import pytest
from PIL import Image

from tests.data.layouts.samples import CORNERS, PIT, SIZE, photo
from tests.data.making import encode, pixels, write_folder
from towers.data.layouts import open_dataset
from towers.errors import UserError

AROUND = [[2, 2], [45, 2], [45, 38], [2, 38]]


def drawn(folder, *shapes, kind="defect"):
    marks = "".join(
        f'<polygon label="{name}" points="{";".join(f"{x},{y}" for x, y in points)}"/>'
        for name, points in shapes
    )
    text = f'<annotations><image name="a.png">{marks}</image></annotations>'
    return open_dataset(write_folder(folder, {"a.png": photo(0), "a.xml": text}), kind).train.get(0)


@pytest.mark.parametrize("step", [1, -1])
def test_a_defect_shows_through_a_larger_shape(tmp_path, step):
    good = drawn(tmp_path, *[("pit", CORNERS), ("ok", AROUND)][::step])
    np.testing.assert_array_equal(good["mask"], PIT)
    stained = drawn(tmp_path, *[("pit", CORNERS), ("stain", AROUND)][::step], kind="segmentation")
    np.testing.assert_array_equal(stained["mask"] == 1, PIT)


def test_a_later_hole_stays_a_hole(tmp_path):
    assert not drawn(tmp_path, ("stain", AROUND), ("ok", CORNERS))["mask"][PIT > 0].any()


@pytest.mark.parametrize(
    ("other", "message"),
    [(("ok", CORNERS), "pit lies wholly under"), (("pit", np.add(CORNERS, 60)), "lie outside it")],
)
def test_a_shape_that_would_vanish_is_refused(tmp_path, other, message):
    with pytest.raises(UserError, match=message):
        drawn(tmp_path, ("pit", CORNERS), other)


def test_a_yolo_line_may_give_the_box_before_its_polygon(tmp_path):
    files = {"a.png": photo(0), "a.txt": "0 .3 .5 .4 .5 .1 .25 .5 .25 .5 .75 .1 .75"}
    mask = open_dataset(write_folder(tmp_path, files), "defect").train.get(0)["mask"]
    np.testing.assert_array_equal(mask, PIT)


def turned(folder, *boxes):
    """Stored as 40x50 and shown as 50x40, while the file states the former."""
    exif = Image.Exif()
    exif[0x0112] = 6
    files = {f"{n}.jpg": encode(pixels(n, SIZE), "JPEG", exif=exif) for n in range(len(boxes))}
    document = {
        "images": [{"id": name, "file_name": name, "height": 40, "width": 50} for name in files],
        "annotations": [
            {"image_id": n, "category_id": 1, "bbox": b} for n, b in zip(files, boxes, strict=True)
        ],
        "categories": [{"id": 1, "name": "pit"}],
    }
    dataset = open_dataset(write_folder(folder, files | {"a.json": json.dumps(document)}), "defect")
    return dataset.train.get(0)["mask"]


def test_other_shapes_tell_which_way_up_a_turned_image_was_annotated(tmp_path):
    either, tall, wide = [5, 10, 20, 20], [1, 1, 5, 48], [1, 1, 48, 5]
    assert turned(tmp_path, either, tall)[10:30, 5:25].all()
    np.testing.assert_array_equal(turned(tmp_path, either, wide), np.rot90(PIT, -1))
    with pytest.raises(UserError, match=r"EXIF turns 0\.jpg.*either way"):
        turned(tmp_path, either, either)
