"""Small copies of the ways in which public sets and exports are laid out."""

import numpy as np
import pytest

from tests.data.layouts.test_annotations import coco_file, photo, voc_file
from tests.data.making import blot, guess_kind, labelled, mask_file, picture, write_folder
from towers.data.layouts import open_dataset
from towers.errors import UserError

RUNS = " ".join(f"{column * 12 + 3} 4" for column in range(3, 8))  # Those of blot().


def photos(form, count=3):
    return {form.format(i): picture(i) for i in range(count)}


@pytest.fixture
def read(tmp_path):
    return lambda files, kind="defect": open_dataset(write_folder(tmp_path / "d", files), kind)


@pytest.mark.parametrize(
    ("lists", "sizes"),
    [({}, {"train": 2, "test": 1}), ({"val.txt": "1"}, {"train": 1, "val": 1, "test": 1})],
)
@pytest.mark.parametrize("marks", ["Annotations/{}.xml", "SegmentationClass/{}.png"])
def test_trainval_gives_the_training_split(read, marks, lists, sizes):
    files = {f"JPEGImages/{i}.jpg": photo(i) if "xml" in marks else picture(i) for i in range(3)}
    files |= {marks.format(i): voc_file() if "xml" in marks else mask_file() for i in range(3)}
    lists = {"trainval.txt": "0\n1", "test.txt": "2"} | lists
    dataset = read(files | {f"ImageSets/Main/{name}": text for name, text in lists.items()})
    assert {split: len(source) for split, source in dataset.splits.items()} == sizes


def test_a_split_in_a_subfolder_is_used(read, tmp_path):
    rows = "split,label,image\ntrain,normal,Normal/0.jpg\ntest,anomaly,Anomaly/0.jpg"
    files = photos("Normal/{}.jpg", 1) | photos("Anomaly/{}.jpg", 1) | {"split_csv/1cls.csv": rows}
    assert read(files).test.names == ["Anomaly/0.jpg"]
    assert list(open_dataset(tmp_path / "d/split_csv/1cls.csv", "defect").splits) == [
        "train",
        "test",
    ]


def test_a_list_of_labels_gets_the_masks_beside_it(read):
    files = photos("images/{}.jpg") | {"labels.csv": "image,label\n0.jpg,1\n1.jpg,1\n2.jpg,0"}
    source = read(files | {"masks/0.png": mask_file()}).train
    np.testing.assert_array_equal(source.get(0)["mask"], blot())
    assert (list(source.labels), source.lacks_mask(1)) == ([1, 1, 0], True)


@pytest.mark.parametrize(("image", "mask"), [("img_{}", "mask_0"), ("{}-image", "0-gt")])
def test_masks_pair_with_images_that_are_named_for_their_role(read, tmp_path, image, mask):
    dataset = read(photos(f"images/{image}.jpg") | {f"masks/{mask}.png": mask_file()})
    assert (list(dataset.train.labels), guess_kind(tmp_path / "d")) == ([1, 0, 0], "defect")


def test_images_and_masks_that_do_not_pair_are_no_classes(tmp_path):
    with pytest.raises(UserError, match=r"masks/z\.png: this mask has no image"):
        guess_kind(write_folder(tmp_path, photos("images/{}.jpg") | {"masks/z.png": mask_file()}))


@pytest.mark.parametrize(
    "rows",
    [
        f"ImageId,ClassId,EncodedPixels\n0.jpg,0,{RUNS}",
        f"ImageId_ClassId,EncodedPixels\n0.jpg_1,\n0.jpg_2,{RUNS}\n1.jpg_1,",
        f"id,encoded_pixels\n0,{RUNS}\n1,-1",
    ],
)
def test_encoded_pixels(read, rows):
    files = photos("train_images/{}.jpg") | photos("test_images/t{}.jpg") | {"train.csv": rows}
    files["sample_submission.csv"] = "ImageId,EncodedPixels\nt0.jpg,1 1"
    assert list(read(files).train.labels) == [1, 0, 0]
    for kind in ("defect", "segmentation"):
        np.testing.assert_array_equal(read(files, kind).train.get(0)["mask"], blot())


@pytest.mark.parametrize("runs", ["0 4", "119 3", "1 2 3", "1 x", "1 99999999999999999999"])
def test_faulty_encoded_pixels_are_refused(read, runs):
    with pytest.raises(UserError, match="its EncodedPixels"):
        read(photos("{}.jpg") | {"train.csv": f"ImageId,EncodedPixels\n0.jpg,{runs}"})


def test_one_lost_mask_does_not_change_the_kind(read, tmp_path):
    files = photos("images/{}.jpg") | {f"masks/{i}.png": mask_file() for i in range(2)}
    with pytest.raises(UserError, match="--kind defect"):
        read(files, "segmentation")
    assert guess_kind(tmp_path / "d") == "segmentation"


def test_label_studios_quoted_names(read):
    names = ("/data/upload/1/my%20part.png", "100%25.png")
    files = {"images/my part.png": photo(), "images/100%25.png": photo(1)}
    dataset = read(files | {"result.json": coco_file({"bbox": [5, 5, 9, 9]}, images=names)})
    assert labelled(dataset)["train"] == dict(zip(files, ("defect", "good"), strict=True))


def test_roboflows_classes_name_the_mask_values(read):
    files = photos("train/{}.jpg", 2) | {f"train/{i}_mask.png": mask_file(i + 1) for i in range(2)}
    files["train/_classes.csv"] = "Pixel Value, Class\n0, background\n1, crack\n2, pit"
    assert read(files, "segmentation").class_names == ("background", "crack", "pit")
    assert read(files).kind_names == ("crack", "pit")


def test_tables_that_are_passed_over_are_named(tmp_path):
    files = photos("train/{}.jpg") | photos("test/{}.jpg")
    files["train/_classes.csv"] = "filename, xmin, ymin, class\n0.jpg, 1, 0, pit"
    with pytest.raises(UserError, match=r"train/_classes\.csv: a table of boxes"):
        guess_kind(write_folder(tmp_path, files))


@pytest.mark.parametrize(
    "shape", [{"bbox": [0.2, 0.2, 0.3, 0.3]}, {"segmentation": [[0.1, 0.1, 0.8, 0.1, 0.8, 0.8]]}]
)
def test_shares_are_not_taken_for_pixels(read, shape):
    with pytest.raises(UserError, match=r"a\.json: the coordinates look like shares"):
        read({"a.png": photo(), "b.png": photo(1), "a.json": coco_file(shape)})
