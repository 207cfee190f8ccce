"""The splits and verdicts that folders give, among the folders around them."""

import pytest

from tests.data.making import labelled, mask_file, picture, write_folder
from towers.data.io.options import Reading
from towers.data.layouts import open_dataset
from towers.errors import UserError


def filled(*folders):
    return {f"{folder}/{i}.jpg": picture(i) for i, folder in enumerate(folders)}


@pytest.fixture
def read(tmp_path):
    def read(files, kind="defect", **options):
        return open_dataset(write_folder(tmp_path / "d", files), kind, reading=Reading(**options))

    return read


def by_split(dataset):
    return {split: list(names.values()) for split, names in labelled(dataset).items()}


def test_mvtec_ad_2_keeps_its_test_images_out_of_training(read):
    files = filled("train/good", "validation/good", "test_public/good", "test_public/bad")
    files |= filled("test_private") | {"test_public/ground_truth/bad/3_mask.png": mask_file()}
    dataset = read(files, good_only=True)
    assert by_split(dataset) == {"train": ["good"], "val": ["good"], "test": ["defect", "good"]}
    assert dataset.findings.unused == ("test_private/0.jpg",)


@pytest.mark.parametrize("marks", ["masks/{}/{}.png", "labels/{}/{}.txt"])
@pytest.mark.parametrize(
    ("folders", "splits"),
    [(("train2017", "val2017"), ["train", "val"]), (("leak_test", "line_2"), ["train"])],
)
def test_masks_and_annotations_get_their_splits_by_one_rule(read, marks, folders, splits):
    mark = mask_file() if marks.endswith("png") else "0 .5 .5 .2 .2"
    files = filled(*(f"images/{folder}" for folder in folders))
    files |= {marks.format(folder, i): mark for i, folder in enumerate(folders)}
    assert list(read(files).splits) == splits


def test_class_folders_get_their_splits_by_that_rule(read):
    dataset = read(filled("train2017/cat", "train2017/dog", "val2017/cat"), "classification")
    assert by_split(dataset) == {"train": ["cat", "dog"], "val": ["cat"]}


@pytest.mark.parametrize(
    "folders",
    [
        ("good/normal", "good/zoom", "defect/normal", "defect/zoom"),
        ("good/positive", "good/negative", "defect/positive", "defect/negative"),
        ("train/good", "test/defect/normal", "test/defect/zoom"),
    ],
)
def test_an_inner_folder_never_overrules_a_verdict(read, folders):
    with pytest.raises(UserError, match=r"defect/n\w+: of the folders defect and n.*Rename"):
        read(filled(*folders))


@pytest.mark.parametrize("bad", ["bad", "scratch"])
def test_a_wrapper_gives_no_verdict(read, bad):
    dataset = read(filled("defects/good", f"defects/{bad}") | {"masks/1.png": mask_file()})
    assert labelled(dataset) == {
        "train": {"defects/good/0.jpg": "good", f"defects/{bad}/1.jpg": "defect"}
    }


@pytest.mark.parametrize(
    ("folder", "verdict"),
    [
        *[(f, "good") for f in ("good_2024", "defect_free_night", "line2_OK", "normal2")],
        *[(f, "defect") for f in ("not_good", "not_ok_2", "broken")],
    ],
)
def test_a_good_folder_may_have_further_words(read, folder, verdict):
    assert labelled(read(filled(folder, "good", "scratch")))["train"][f"{folder}/0.jpg"] == verdict


@pytest.mark.parametrize("folder", ["normal_wear", "good_and_bad"])
def test_a_name_that_may_mean_good_is_refused(read, folder):
    with pytest.raises(UserError, match=f"{folder}: its name may mean good"):
        read(filled("good", folder))
