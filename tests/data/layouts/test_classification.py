import gzip
import io
import struct

import numpy as np
import pytest

from tests.data.making import labelled, mask_file, picture, pixels, write_folder
from towers.data.layouts import open_dataset
from towers.errors import UserError

PHOTOS = {"x/a.jpg": picture(0), "x/b, 2.jpg": picture(1), "y/c.jpg": picture(2)}
IMAGES, LABELS = pixels(0, (4, 6, 6)), np.array([2, 0, 1, 2], np.uint8)


def opened(tmp_path, files):
    return open_dataset(write_folder(tmp_path / "d", files), "classification")


@pytest.mark.parametrize(
    "train",
    [
        'x/a.jpg,玫瑰\n"x/b, 2.jpg",daisy',
        "x\\a.jpg 0\nx\\b, 2.jpg 1",
        "Daisy;x/b, 2.jpg\n玫瑰;x/a.jpg",
        "size\tlabel\tfile\n9\t玫瑰\t/old/home/x/a.jpg\n9\tdaisy\t/old/home/x/b, 2.jpg",
        'filename,species\nx/a.jpg,玫瑰\n"x/b, 2.jpg",daisy',
    ],
)
def test_lists_take_their_indices_from_the_labels_file(tmp_path, train):
    lists = {"train_set.csv": train, "eval_set.csv": "y/c.jpg,daisy", "labels.txt": "玫瑰\ndaisy\n"}
    dataset = opened(tmp_path, PHOTOS | lists)
    assert dataset.class_names == ("玫瑰", "daisy")
    assert labelled(dataset) == {
        "train": {"x/a.jpg": "玫瑰", "x/b, 2.jpg": "daisy"},
        "val": {"y/c.jpg": "daisy"},
    }
    np.testing.assert_array_equal(dataset.val.get(0)["image"], pixels(2))


def test_bare_names_numeric_labels_and_a_test_list_without_labels(tmp_path):
    files = {"train/a.jpg": picture(0), "train/b.jpg": picture(1), "test/a.jpg": picture(2)}
    dataset = opened(tmp_path, files | {"train.csv": "a.jpg,10\nb.jpg,9", "test.csv": "a.jpg"})
    assert dataset.class_names == ("9", "10")
    assert labelled(dataset) == {"train": {"train/a.jpg": "10", "train/b.jpg": "9"}}
    assert "test.csv" in dataset.notes[-1]


def test_bad_rows_are_listed_with_file_and_line(tmp_path):
    lists = {"train.csv": "x/a.jpg,a\n\ny/c.jpg,b\ncut.jpg,a\nx/b, 2.jpg,a", "val.csv": "y/c.jpg,2"}
    with pytest.raises(UserError, match="4 problems") as caught:
        opened(tmp_path, PHOTOS | lists | {"labels.txt": "a\nc", "cut.jpg": picture(0)[:99]})
    for part in (
        "train.csv, line 3: unknown label 'b'",
        "train.csv, line 4: cut.jpg: the image is truncated",
        "train.csv, line 5: expected an image and its label",
        "val.csv, line 1: unknown label '2'",
    ):
        assert part in str(caught.value)


def test_unnamed_further_columns_are_not_guessed(tmp_path):
    with pytest.raises(UserError, match=r"train.csv, line 1: .* in a header"):
        opened(tmp_path, PHOTOS | {"train.csv": "x/a.jpg,a,Anna\ny/c.jpg,b,Ben"})


def test_rival_lists_are_not_chosen_between(tmp_path):
    with pytest.raises(UserError, match=r"several lists.*new\.csv, old\.csv"):
        opened(tmp_path, PHOTOS | {"old.csv": "x/a.jpg,a", "new.csv": "x/a.jpg,b"})


@pytest.mark.parametrize(
    "expected",
    [
        {"train": {"car/1.jpg": "car", "train/1.jpg": "train", "train/2.jpg": "train"}},
        {"train": {"mask/1.jpg": "mask", "no mask/old/1.jpg": "no mask"}},
        {
            "train": {"train/CNV/1.jpeg": "CNV", "train/NORMAL/1.jpeg": "NORMAL"},
            "val": {"Validation/NORMAL/1.jpeg": "NORMAL"},
            "test": {"test/CNV/1.jpeg": "CNV"},
        },
    ],
)
def test_a_folder_per_class(tmp_path, expected):
    names = [name for names in expected.values() for name in names]
    files = {name: picture(seed) for seed, name in enumerate(names)}
    dataset = opened(tmp_path, files | {"preview.png": picture(0)})
    assert labelled(dataset) == expected
    assert "preview.png" in dataset.notes[0]


def test_a_class_that_training_lacks_is_an_unknown_label(tmp_path):
    files = dict.fromkeys(["train/cat/1.jpg", "train/dog/1.jpg", "val/cats/1.jpg"], picture(0))
    with pytest.raises(UserError, match="the val folder cats: unknown label"):
        opened(tmp_path, files)


@pytest.mark.parametrize(
    ("image", "mask", "kind"),
    [("p{}/a.jpg", "p{}/a_label.bmp", "defect"), ("images/{}.jpg", "masks/{}.png", "segmentation")],
)
def test_folders_with_masks_are_not_classes(tmp_path, image, mask, kind):
    files = {n.format(i): d for i in (1, 2) for n, d in ((image, picture(i)), (mask, mask_file()))}
    with pytest.raises(UserError, match=f"looks like {kind} data"):
        opened(tmp_path, files)


def idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


def npz(**arrays):
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    return buffer.getvalue()


def assert_holds_the_arrays(source):
    assert list(source.labels) == list(LABELS)
    images = np.stack([source.get(i)["image"] for i in range(4)])
    np.testing.assert_array_equal(images, IMAGES[..., None], strict=True)


@pytest.mark.parametrize(("suffix", "pack"), [("", bytes), (".gz", gzip.compress)])
def test_idx_files(tmp_path, suffix, pack):
    files = {
        "train-images-idx3-ubyte": IMAGES,
        "train-labels-idx1-ubyte": LABELS,
        "t10k-images.idx3-ubyte": IMAGES[:1],
        "t10k-labels.idx1-ubyte": LABELS[:1],
    }
    files = {name + suffix: pack(idx(array)) for name, array in files.items()}
    dataset = opened(tmp_path, files | {"labels.txt": "c\nb\na"})
    assert_holds_the_arrays(dataset.train)
    assert labelled(dataset)["test"] == {"test/000000": "a"}


@pytest.mark.parametrize(
    "arrays",
    [
        {"x_train": IMAGES, "y_train": LABELS, "x_test": IMAGES[:1], "y_test": LABELS[:1]},
        {"trainX": IMAGES[:, None] / 255, "trainY": np.eye(3)[LABELS]},
        {"images": IMAGES.reshape(4, -1).astype(int), "labels": LABELS[:, None] + 1.0},
        {"X": IMAGES[..., None], "y": np.array(["c", "a", "b", "c"])},
        {"x": IMAGES, "y": LABELS, "class_names": ["z", "y", "x"], "extra": np.array([{}])},
        {"arr_0": IMAGES, "arr_1": LABELS},
    ],
)
def test_npz_forms(tmp_path, arrays):
    root = write_folder(tmp_path, {"set.npz": npz(**arrays), "other.npz": b""})
    dataset = open_dataset(f"{root}/set.npz", "classification")
    assert_holds_the_arrays(dataset.train)
    assert dataset.class_names == tuple(arrays.get("class_names", sorted(dataset.class_names)))
    assert (dataset.name, "test" in dataset.splits) == ("set", "x_test" in arrays)


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.npz", npz(x=IMAGES, y=np.array([{}] * 4)), "pickled objects, never loaded"),
        ("a.npz", npz(x=IMAGES, y=LABELS[:3]), "each of 4 images"),
        ("a.npz", npz(x=IMAGES * np.nan, y=LABELS), "holds no number"),
        ("a.npz", npz(x_train=IMAGES), "no train labels"),
        ("a.npz", npz(foo=IMAGES), "Name the arrays"),
        ("a.npz", npz(x=IMAGES)[:-9], "is damaged"),
        ("images-idx3-ubyte", idx(IMAGES)[:-1], "truncated"),
        ("images-idx3-ubyte.gz", gzip.compress(idx(IMAGES))[:-9], "truncated"),
        ("images-idx3-ubyte", b"\0\0\x08\x03" + b"\x7f" * 12, "past the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arrays(tmp_path, name, data, message):
    with pytest.raises(UserError, match=message):
        opened(tmp_path, {name: data})
