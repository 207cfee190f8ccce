import numpy as np
import pytest
from PIL import Image

from tests.data.making import (
    blot,
    encode,
    guess_kind,
    labelled,
    mask_file,
    picture,
    write_folder,
    write_zip,
)
from towers.data.layouts import open_dataset
from towers.errors import UserError
from towers.tasks.defect.detection import DefectDetection

MARKED, BLANK = mask_file(), mask_file(0)


def opened(tmp_path, files):
    return open_dataset(write_folder(tmp_path / "d", files), "defect")


def test_parts_read_alike_from_a_zip_and_a_folder(tmp_path):
    files = {}
    for i in range(6):
        files[f"kos{i // 2}/Part{i % 2}.jpg"] = picture(i, "JPEG")
        files[f"kos{i // 2}/Part{i % 2}_label.bmp"] = mask_file(int(i == 3), "BMP")
    wrapped = {f"wrap/{name}": data for name, data in files.items()}
    both = (
        opened(tmp_path, files),
        open_dataset(write_zip(tmp_path / "My set.zip", wrapped), "defect"),
    )
    for dataset in both:
        assert (dataset.layout, dataset.class_names) == ("masks beside images", ("good", "defect"))
        assert dataset.train.names == list(files)[::2]
        assert dataset.train.groups == ["kos0", "kos0", "kos1", "kos1", "kos2", "kos2"]
        assert list(dataset.train.labels) == [0, 0, 0, 1, 0, 0]
        np.testing.assert_array_equal(dataset.train.get(3)["mask"], blot(), strict=True)
        np.testing.assert_array_equal(dataset.train.get(0)["mask"], blot(0), strict=True)
    keys = [[dataset.train.content_key(i) for i in range(6)] for dataset in both]
    assert keys[0] == keys[1]
    assert len(set(keys[0])) == 6
    assert both[1].name == "My-set"


def test_the_content_key_follows_the_mask(tmp_path):
    sources = (opened(tmp_path, {"a.jpg": picture(0), "a.png": m}).train for m in (MARKED, BLANK))
    assert len({source.content_key(0) for source in sources}) == 2


@pytest.mark.parametrize(
    "mask", ["{}_label.bmp", "{}_GT.png", "{}-Mask.PNG", "{}.png", "masks/{}.png", "gt/{}.JPG.png"]
)
def test_mask_names(tmp_path, mask):
    files = {"é, 一.JPG": picture(0), mask.format("é, 一"): MARKED}
    files |= {"b.JPG": picture(1), mask.format("b"): BLANK}
    deep = {f"line/day 1/{name}": data for name, data in files.items()}
    for number, tree in enumerate([files, deep]):
        dataset = opened(tmp_path / str(number), tree)
        assert labelled(dataset) == {"train": {"b.JPG": "good", "é, 一.JPG": "defect"}}


def test_kolektor_sdd2(tmp_path):
    files = {"train/1.png": picture(0), "train/1_GT.png": MARKED}
    files |= {"train/1 (copy).png": picture(0), "train/1_GT (copy).png": MARKED}
    files |= {"test/1.png": picture(1), "test/1_GT.png": BLANK}
    assert labelled(opened(tmp_path, files)) == {
        "train": {"train/1.png": "defect", "train/1 (copy).png": "defect"},
        "test": {"test/1.png": "good"},
    }


@pytest.mark.parametrize(
    ("good", "bad", "mask"),
    [
        ("good", "defect", "masks/1.png"),
        ("OK", "NG", "masks/NG/1_mask.png"),
        ("images/good", "images/defective", "ground_truth/1.png"),
        ("good_images", "defect_images", "defect_masks/1.png"),
        ("good", "defect", "defect/masks/1.png"),
        ("good", "defect/scratch", "masks/1.png"),
        ("good", "scratch", "scratch/1_mask.png"),
    ],
)
def test_good_and_defect_folders_with_some_masks(tmp_path, good, bad, mask):
    expected = {f"{good}/1.jpg": "good", f"{bad}/1.jpg": "defect", f"{bad}/2.jpg": "defect"}
    dataset = opened(tmp_path, dict.fromkeys(expected, picture(0)) | {mask: MARKED})
    assert labelled(dataset) == {"train": expected}
    masks = [dataset.train.get(dataset.train.names.index(n)).get("mask") for n in expected]
    assert [None if mask is None else mask.sum() for mask in masks] == [0, 20, None]
    assert any(note.startswith("1 of 2 defective images have a mask") for note in dataset.notes)
    assert guess_kind(tmp_path / "d") == "defect"


def test_mvtec_is_split_anew(tmp_path):
    images = ["train/good/000.png", "test/good/000.png", "test/cut/000.png", "test/hole/000.png"]
    files = {name: picture(i) for i, name in enumerate(images)} | {"license.txt": "terms"}
    files["ground_truth/cut/000_mask.png"] = MARKED
    files["ground_truth/hole/000_mask.png"] = encode(255 - blot(255))
    dataset = opened(tmp_path, files)
    assert (dataset.layout, list(dataset.splits)) == ("MVTec", ["train"])
    assert [dataset.train.get(i)["mask"].sum() for i in range(4)] == [20, 0, 100, 0]
    assert len(set(dataset.train.groups)) == 4
    assert any("not comparable" in note for note in dataset.notes)


def test_a_csv_of_everything(tmp_path):
    table = "Split;Image;Mask;Label;Group\ntrain;a.jpg;m\\a.png;;p1\ntrain;b.jpg;;1;p1\n"
    table += "val;c.jpg;N/A;OK;p2\ntest;d.jpg;m/d.png;;p3\n"
    files = {f"{name}.jpg": picture(0) for name in "abcd"} | {"m/a.png": MARKED, "m/d.png": BLANK}
    root = write_folder(tmp_path, files | {"parts.csv": table, "folds.csv": "p1,0\n"})
    for path in (root, f"{root}/parts.csv"):
        dataset = open_dataset(path, "defect")
        assert labelled(dataset) == {
            "train": {"a.jpg": "defect", "b.jpg": "defect"},
            "val": {"c.jpg": "good"},
            "test": {"d.jpg": "good"},
        }
        assert dataset.train.groups == ["p1", "p1"]
        assert ["mask" in dataset.train.get(i) for i in (0, 1)] == [True, False]


@pytest.mark.parametrize("drawn_upright", [True, False])
def test_a_mask_follows_its_rotated_image(tmp_path, drawn_upright):
    exif = Image.Exif()
    exif[0x0112] = 6
    mask = np.rot90(blot(), -1) if drawn_upright else blot()
    files = {"a.jpg": encode(blot(255), "JPEG", exif=exif), "a_mask.png": encode(mask)}
    sample = opened(tmp_path, files).train.get(0)
    assert sample["mask"].shape == (10, 12)
    np.testing.assert_array_equal(sample["mask"], sample["image"][..., 0] > 127)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (
            {
                "cut.jpg": picture(0, "JPEG")[:-40], "cut_mask.png": BLANK,
                "small.jpg": picture(0), "small_mask.png": encode(blot()[:5]),
                "alone.jpg": picture(0), "orphan_mask.png": BLANK,
                "good.jpg": picture(0), "good_gt.png": BLANK,
            },
            [
                "cut.jpg: the image is truncated",
                "small_mask.png: the mask is 5x10 but its image is 12x10",
                "alone.jpg: the image has no mask",
                "orphan_mask.png: this mask has no image",
            ],
        ),
        (
            {
                "good/a.jpg": picture(0), "masks/a.png": MARKED,
                "defect/b.jpg": picture(0), "masks/b.png": BLANK,
                "unsure/c.jpg": picture(0),
            },
            ["good/a.jpg is filed as good", "b.jpg is filed as defective", "unsure/c.jpg: neither"],
        ),
        (
            {
                "a.jpg": picture(0),
                "l.csv": "image,label,split\na.jpg,ok\na.jpg,goood\nb.jpg,ok\n"
                         "a.jpg,ok,tset\na.jpg\na.jpg,1",
            },
            [
                "l.csv, line 3: unknown label 'goood'",
                "l.csv, line 2, 3, 4, 6, 7: the split is blank",
                "line 4: b.jpg does not exist",
                "line 5: unknown split 'tset'",
                "line 6: expected an image and its label or mask",
                "line 7: l.csv, line 2 says otherwise",
            ],
        ),
    ],
)  # fmt: skip
def test_all_problems_are_listed_at_once(tmp_path, files, expected):
    with pytest.raises(UserError, match=f"has {len(expected)} problems") as caught:
        opened(tmp_path, files)
    assert [part for part in expected if part not in str(caught.value)] == []


def test_only_good_images_are_refused_as_one_class(tmp_path):
    dataset = opened(tmp_path, {f"good/{i}.png": picture(i) for i in range(5)})
    with pytest.raises(UserError, match=r"class 'good'.*learns from defects"):
        DefectDetection().check_training_split(dataset)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (None, "does not exist"),
        ({".DS_Store": ""}, "holds no files"),
        ({"notes.doc": ""}, "0 images, and other files: 1 .doc"),
        ({"a.png": picture(0)}, "Nothing labels them.*good/ and defect/"),
        ({"cat/a.png": picture(0), "dog/a.png": picture(1)}, "classification data.*resnet18"),
    ],
)
def test_a_wrong_path_says_what_is_there(tmp_path, files, message):
    if files:
        write_folder(tmp_path / "here", files)
    with pytest.raises(UserError, match=f"here'.*{message}") as caught:
        open_dataset(tmp_path / "here", "defect")
    assert "\n" not in str(caught.value)
