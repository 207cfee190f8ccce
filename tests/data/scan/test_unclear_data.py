"""Data that could be misread without a word: it is read rightly, reported or refused."""

import numpy as np
import pytest

from tests.data.making import (
    blot,
    class_list,
    encode,
    guess_kind,
    labelled,
    picture,
    pixels,
    write_folder,
)
from towers.data.layouts import open_dataset
from towers.data.source import Subset
from towers.data.splits.pooling import pooled
from towers.errors import UserError

PETS = {"cat/1.jpg": "cat", "dog/2.jpg": "dog"}
RUN = ("cat", "dog", "fox")


def photos(*names):
    return {name: picture(i) for i, name in enumerate(names)}


def stripes(*values):
    return np.resize(np.array(values, np.uint8), 12).repeat(10).reshape(12, 10)


def masked(*masks):
    files = photos(*(f"images/{i}.jpg" for i in range(len(masks))))
    return files | {f"masks/{i}.png": encode(mask) for i, mask in enumerate(masks)}


@pytest.fixture
def read(tmp_path):
    def read(files, kind="classification", classes=None):
        return open_dataset(write_folder(tmp_path / "d", files), kind, classes)

    return read


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("cat/3.heic", "?"),
        ("dog/bare", picture(0, "JPEG")),
        ("cat/mean.npz", "?"),
        ("notes/todo.txt", "?"),
        ("predictions.csv", "image,label\ncat/1.jpg,dog\ndog/2.jpg,cat"),
        ("scores.csv", "image,score\ncat/1.jpg,0.9\ndog/2.jpg,0.2"),
        ("credits.csv", "file,photographer\ncat/1.jpg,Ann\ndog/2.jpg,Bob"),
        ("names.csv", "id,label\n1,Cat\n2,Dog"),
    ],
    ids=lambda value: str(value)[:15],
)
def test_a_stray_file_is_reported_and_changes_nothing(read, name, content):
    dataset = read(photos(*PETS) | {name: content})
    assert labelled(dataset) == {"train": PETS}
    assert len(dataset.notes) == 1
    assert dataset.notes[0].startswith("Files that are not used: 1 ")
    assert name in dataset.notes[0]


def test_notes_name_the_used_list_and_all_that_it_leaves_out(read):
    lists = {"train.csv": "cat/1.jpg,cat", "val_v2.csv": "dog/2.jpg,dog", "labels.txt": "cat\ndog"}
    assert read(photos(*PETS) | lists).notes == (
        "The samples are those listed in train.csv.",
        "Files that are not used: 1 .jpg (dog/2.jpg); 1 .csv (val_v2.csv).",
        "The labels come from the layout lists, not from the folders' names. To go by those, "
        "give --layout class_folders.",
    )


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([*PETS, "bird/1.jp2"], "folder bird: it holds files such as bird/1.jp2, but no image"),
        (["cat/1.jpg", "bird/1.jp2"], "1 images in cat/, and other files: 1 .jp2.* .jpg"),
        ([f"{year}/{name}" for year in (2023, 2024) for name in PETS], "either could be"),
    ],
)
def test_unclear_class_folders_are_refused(read, names, message):
    with pytest.raises(UserError, match=message):
        read(photos(*names))


@pytest.mark.parametrize(
    "form", ["seg_{0}/seg_{0}/{1}", "{0}_images/{1}", "{0}/images/{1}", "{1}/{0}", "{0}/{1}/day"]
)
def test_split_folders_are_no_classes(read, form):
    expected = {s: {f"{form.format(s, c)}/1.jpg": c for c in RUN} for s in ("train", "test")}
    assert labelled(read(photos(*expected["train"], *expected["test"]))) == expected


@pytest.mark.parametrize(
    "names",
    [
        ("mask/1.png", "no_mask/1.png"),
        ("toy_train/1.jpg", "freight_train/1.jpg"),
        (
            "train/cat/day/1.jpg",
            "train/cat/night/1.jpg",
            "train/dog/day/1.jpg",
            "train/dog/night/1.jpg",
        ),
    ],
)
def test_classes_that_only_look_like_something_else(read, names):
    classes = {name.removeprefix("train/").split("/")[0] for name in names}
    assert set(read(photos(*names)).class_names) == classes


@pytest.mark.parametrize(
    ("folders", "name", "text"),
    [
        (("train", "train"), "labels.csv", "id,breed\n1,1\n2,b"),
        (("train", "train"), "labels.csv", "image,label\n1.jpg,1\n2.png,b"),
        (("train_images", "train_images"), "train.csv", "id_code,diagnosis\n1,1\n2,b"),
        (("part_1", "part_2"), "metadata.csv", "image_id,label\n1,1\n2,b"),
    ],
)
def test_ids_are_found_by_their_stems(read, folders, name, text):
    expected = {f"{folders[0]}/1.jpg": "1", f"{folders[1]}/2.png": "b"}
    files = photos(*expected, "test/1.jpg") | {"sample_submission.csv": "id,label\n1,b"}
    assert labelled(read(files | {name: text})) == {"train": expected}


def test_training_never_takes_a_missing_image_from_the_test_folder(read):
    with pytest.raises(UserError, match="line 3: 2 does not exist"):
        read(photos("train/1.jpg", "test/2.jpg") | {"train.csv": "id,breed\n1,a\n2,b"})


@pytest.mark.parametrize(
    ("first", "names", "warned"),
    [(1, "a\nb\nc", True), (0, "a\nb\nc", False), (1, "1 a\n2 b\n3 c", False)],
)
def test_numbers_that_may_count_from_one(read, first, names, warned):
    rows = f"cat/1.jpg,{first}\ndog/2.jpg,2"
    dataset = read(photos(*PETS) | {"train.csv": rows, "labels.txt": names})
    assert any("count from 0" in note for note in dataset.notes) == warned


def jpeg_masks(*values):
    mask = np.zeros((48, 48), np.uint8)
    mask[3:25, 5:43], mask[30:41, 5:30] = values
    return {"images/0.png": encode(mask), "masks/0.jpg": encode(mask, "JPEG")}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (masked(blot(1), blot(255)), "masks/1.png: 255 occurs only beside 0"),
        (masked(blot(255)) | {"classes.txt": "a\nb\nc"}, "255 occurs only beside 0"),
        (masked(blot(255)) | {"classes.txt": "person"}, "names only 'person'.*background"),
        (masked(blot(0)), "only the value 0"),
        (jpeg_masks(255, 128), "JPEG changes"),
        (jpeg_masks(1, 2), "JPEG changes"),
    ],
)
def test_unclear_masks_are_refused(read, files, message):
    with pytest.raises(UserError, match=message):
        read(files, "segmentation")


def with_stray():
    mask = blot(255)
    mask[0, 0] = 1
    return masked(mask, blot(255), blot(0))


def coloured(mask):
    return np.uint8([(68, 1, 84), (253, 231, 36)])[mask]


SPOT = np.pad(np.ones((2, 2), np.uint8), ((5, 5), (4, 4)))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (masked(255 - blot(255)), "1 of 1 masks mark most"),
        (masked(stripes(0, 1, 255), blot(255), blot(255)), "2 masks hold only 0 and 255"),
        (with_stray(), r"masks/0\.png: a few pixels.*`255 ignore`"),
        (masked(255 - SPOT * 255), "background seems not to be black"),
        (masked(coloured(blot()), coloured(blot(0))), "background seems not to be black"),
        (masked(blot() + 1, blot(0) + 1), "background seems not to be black"),
    ],
)
def test_unclear_defect_masks_are_refused(read, files, message):
    with pytest.raises(UserError, match=message):
        read(files, "defect")


def test_the_remedies_for_unclear_defect_masks_work(read):
    names = {"classes.txt": "0 background\n1 defect\n255 ignore"}
    assert list(read(with_stray() | names, "defect").train.labels) == [1, 0, 0]
    files = masked(blot(0) + 1, blot(0) + 1, blot(0)) | {"classes.txt": "0 good\n1 defect"}
    assert list(read(files, "defect").train.labels) == [1, 1, 0]


def test_black_and_white_jpeg_masks_are_read(read):
    assert read(jpeg_masks(255, 255), "segmentation").train.get(0)["mask"].sum() == 22 * 38 + 275


def test_a_class_list_can_declare_the_ignore_index(read):
    files = masked(blot(1), blot(255)) | {"classes.txt": "0 road\n1 car\n255 ignore"}
    dataset = read(files, "segmentation")
    np.testing.assert_array_equal(dataset.train.get(1)["mask"], blot(255))
    assert "Share of the pixels: road 90.9%, car 9.09%." in dataset.notes


def test_pascal_vocs_lists_give_the_splits(read):
    files = photos(*(f"JPEGImages/{i}.jpg" for i in range(3)))
    files |= {f"SegmentationClass/{i}.png": encode(blot()) for i in range(2)}
    lists = {"Segmentation/train": "1\n", "Segmentation/val": "0\n", "Main/train": "0\n2\n"}
    dataset = read(files | {f"ImageSets/{n}.txt": t for n, t in lists.items()}, "segmentation")
    assert (dataset.train.names, dataset.val.names) == (["JPEGImages/1.jpg"], ["JPEGImages/0.jpg"])


def test_a_longer_class_list_means_segmentation(tmp_path):
    files = {"a.jpg": picture(0), "a_mask.png": encode(stripes(0, 0, 0, 1, 2))}
    assert guess_kind(write_folder(tmp_path, files)) == "defect"
    assert guess_kind(write_folder(tmp_path, {"classes.txt": "a\nb\nc"})) == "segmentation"


def test_binary_arrays_with_unlabelled_test_images_and_a_stray_archive(tmp_path):
    images = np.stack([blot(), blot()])
    np.savez(tmp_path / "a.npz", x_train=images, y_train=[0, 1], x_test=images)
    np.savez(tmp_path / "mean.npz", mean=[1])
    dataset = open_dataset(tmp_path, "classification")
    np.testing.assert_array_equal(dataset.train.get(0)["image"][..., 0], blot(255))
    assert (list(dataset.splits), dataset.train.channels) == (["train"], 1)
    assert "x_test" in dataset.notes[0]
    assert "mean.npz" in dataset.notes[1]


@pytest.mark.parametrize("name", ["a.tar.gz", "a.tgz"])
def test_other_archives_must_be_unpacked(tmp_path, name):
    with pytest.raises(UserError, match="Unpack it"):
        open_dataset(f"{write_folder(tmp_path, {name: '?'})}/{name}", "classification")


def test_one_colour_image_makes_the_data_colour(read):
    grey = encode(pixels(0, (12, 10)))
    dataset = read({"train/a/1.png": grey, "train/b/1.png": picture(0), "test/a/1.png": grey})
    sources = (dataset.train, dataset.test, pooled(dataset), Subset(dataset.train, [0]))
    assert [source.channels for source in sources] == [3, 1, 3, 3]


@pytest.mark.parametrize(
    ("files", "labels"),
    [
        (photos("cat/1.jpg", "fox/1.jpg"), [0, 2]),
        (photos("fox/1.jpg"), [2]),
        (photos("train/dog/1.jpg", "test/fox/1.jpg"), [1, 2]),
        (photos(*PETS) | {"labels.txt": "owl\ndog\ncat"}, [0, 1]),
        (photos("1.jpg") | {"labels.txt": "Fox\ncat", "test.csv": "1.jpg,0"}, [2]),
    ],
)
def test_new_data_gets_the_runs_indices(read, files, labels):
    dataset = read(files, classes=RUN)
    assert (dataset.class_names, list(pooled(dataset).labels)) == (RUN, labels)


@pytest.mark.parametrize("extra", [{}, {"labels.txt": "cat\nowl"}])
def test_a_class_that_the_run_lacks_is_refused(read, extra):
    with pytest.raises(UserError, match=r"'owl'.*cat, dog, fox"):
        read(photos("cat/1.jpg", "owl/1.jpg") | extra, classes=RUN)


@pytest.mark.parametrize(
    ("run", "stored", "names", "expected"),
    [
        (RUN, (0, 1), "", (0, 1)),
        (RUN, (0,), "", (0,)),
        (RUN, (0, 1, 255), "fox\ncat", (2, 0, 255)),
        (RUN[:2], (0, 255), "", (0, 1)),
        (("value_0", "value_100", "value_200"), (0, 200), "", (0, 2)),
    ],
)
def test_new_masks_get_the_runs_indices(read, run, stored, names, expected):
    dataset = read(masked(stripes(*stored)) | class_list(names), "segmentation", run)
    assert dataset.class_names == run
    np.testing.assert_array_equal(dataset.train.get(0)["mask"], stripes(*expected))


def test_other_shades_than_the_runs_are_refused(read):
    run = read(masked(stripes(0, 100, 200)), "segmentation").class_names
    for classes in (run, RUN):
        with pytest.raises(UserError, match=r"holds class 150.* the run's classes"):
            read(masked(stripes(0, 150, 200)), "segmentation", classes)
