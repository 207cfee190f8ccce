import cv2
import numpy as np
import pytest

from tests.data.making import blot, encode, picture, write_folder
from towers.data.io.files import Files
from towers.data.layouts import open_dataset
from towers.data.scan.class_lists import read_classes
from towers.data.source import NO_LABEL
from towers.errors import UserError

NAMES = ("background", "traffic light", "class 2")
COLOURS = ((0, 0, 0), (250, 170, 30), (0, 0, 255))
MASK = blot(2) + np.eye(12, 10, -6, np.uint8)


def opened(tmp_path, mask, **extra):
    files = {"images/a b.jpg": picture(0), "masks/a b.png": encode(mask)}
    files |= {name.replace("_txt", ".txt"): text for name, text in extra.items() if text}
    return open_dataset(write_folder(tmp_path, files), "segmentation")


def test_an_annotation_tools_export(tmp_path):
    files = {f"images/{n}.jpg": picture(0) for n in ("a b", "c")}
    files |= {"l/1.png": encode(MASK), "l/2.png": encode(np.array(COLOURS, np.uint8)[MASK])}
    files |= {"train.txt": "/images/a b.jpg /l/1.png\r\n", "val.txt": "images/c.jpg\tl/2.png"}
    files |= {"classes.txt": "\n".join(NAMES), "palette.txt": "0 0 0\n250 170 30\n0 0 255\n9 9 9"}
    dataset = open_dataset(write_folder(tmp_path, files), "segmentation")
    assert (dataset.class_names, dataset.palette) == (NAMES, COLOURS)
    assert (dataset.train.names, list(dataset.val.labels)) == (["images/a b.jpg"], [NO_LABEL])
    for source in (dataset.train, dataset.val):
        np.testing.assert_array_equal(source.get(0)["mask"], MASK, strict=True)


@pytest.mark.parametrize(
    ("images", "masks"),
    [("images/{}", "annotations/{}"), ("{}/img", "{}/labels"), ("{}", "{}_masks")],
)
def test_parallel_folders_with_splits(tmp_path, images, masks):
    files = {}
    for value, split in enumerate(["train", "val"], 1):
        files[f"{images.format(split)}/1.png"] = picture(value)
        files[f"{masks.format(split)}/1.png"] = encode(blot(value))
    dataset = open_dataset(write_folder(tmp_path, files), "segmentation")
    assert {s: one.get(0)["mask"].max() for s, one in dataset.splits.items()} == {
        "train": 1,
        "val": 2,
    }
    assert len(dataset.class_names) == 3


@pytest.mark.parametrize(
    ("stored", "classes", "expected"),
    [
        (blot(255), "", blot(1)),
        (blot(255), "background\nperson", blot(1)),
        (np.array([0, 128, 255], np.uint8)[MASK], "", MASK),
        (np.array([0, 1, 255], np.uint8)[MASK], "", np.array([0, 1, 255])[MASK]),
    ],
)
def test_what_255_means_follows_from_all_masks(tmp_path, stored, classes, expected):
    dataset = opened(tmp_path, stored, classes_txt=classes)
    np.testing.assert_array_equal(dataset.train.get(0)["mask"], expected)
    assert sum(note.startswith("Mask ") for note in dataset.notes) == 1


def test_soft_black_and_white_masks_have_two_classes(tmp_path):
    soft = cv2.GaussianBlur(
        cv2.circle(np.zeros((64, 64), np.uint8), (30, 30), 20, 255, -1), (5, 5), 1
    )
    files = {"images/a.png": encode(soft), "masks/a.png": encode(soft)}
    dataset = open_dataset(write_folder(tmp_path, files), "segmentation")
    assert len(dataset.class_names) == 2
    np.testing.assert_array_equal(dataset.train.get(0)["mask"], soft > 127)


def test_an_index_out_of_range_is_named_with_its_line(tmp_path):
    with pytest.raises(
        UserError, match=r"train.txt, line 2: masks/a b.png: .* class 2, but classes"
    ):
        opened(tmp_path, MASK, classes_txt="a\nb", train_txt="\nimages/a b.jpg masks/a b.png")


def test_an_unreadable_palette_does_not_stop_training(tmp_path):
    dataset = opened(tmp_path, MASK, palette_txt="0 0 0\nreddish\n1 1 1")
    assert dataset.palette == ()
    assert "palette.txt, line 2" in dataset.notes[0]


def classes_of(tmp_path, name, text, kind="segmentation"):
    return read_classes(Files(write_folder(tmp_path, {name: text})), kind)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffbackground\r\n\r\ntraffic light \r\nclass 2",
        'name\n"background",,\n"traffic light",,\n"class 2",,',
        "# classes\n__ignore__\nbackground\ntraffic light\nclass 2",
        "2:class 2\n0:background\n1:traffic light\n255:void",
        "Street classes, May\n\nlabel\nbackground\ntraffic light\nclass 2",
        "Classes:\nbackground\ntraffic light\nclass 2",
        "background\n\ntraffic light\nclass 2",
        "1 traffic light\n2 class 2",
        "background,0\ntraffic light,1\nclass 2,2",
        "background, traffic light, class 2",
    ],
)
def test_forms_of_a_class_list(tmp_path, text):
    assert classes_of(tmp_path, "classes.txt", text).names == NAMES


@pytest.mark.parametrize(
    "names",
    [
        ("tench, Tinca tinca", "red"),
        ("1 euro", "2 euro"),
        ("3", "1", "2"),
        ("red", "green", "label"),
    ],
)
def test_names_that_only_look_like_numbers_or_headings(tmp_path, names):
    assert classes_of(tmp_path, "labels.txt", "\n".join(names), "classification").names == names


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("name,r,g,b", "{name},{r},{g},{b}"),
        ("My classes\nBlue;Green;Red;Class;ID", "{b};{g};{r};{name};{i}"),
        ("name,r,g,b", "{name},{r:.2E},{g:.2E},{b:.1f}"),
        ("", "{i},{name},{r},{g},{b}"),
        ("", "{r} {g} {b}\t{name}"),
        ("class,color", '{name},"({r}, {g}, {b})"'),
        ("id,name,hex", "{i},{name},#{r:02x}{g:02X}{b:02x}"),
        ("", '"{name}","{i}","{r}","{g}","{b}"'),
    ],
)
def test_forms_of_a_class_dictionary(tmp_path, header, row):
    pairs = enumerate(zip(NAMES, COLOURS, strict=True))
    rows = [row.format(i=i, name=name, r=r, g=g, b=b) for i, (name, (r, g, b)) in pairs]
    classes = classes_of(tmp_path, "class_dictionary.csv", "\n".join([header, *rows]))
    assert (classes.names, classes.palette) == (NAMES, COLOURS)


@pytest.mark.parametrize("header", ["", "name,r,g,b"])
def test_a_first_row_with_a_broken_colour_is_no_title(tmp_path, header):
    with pytest.raises(UserError, match="line 2: expected a colour"):
        classes_of(tmp_path, "class_dictionary.csv", f"{header}\na,n/a,0,0\nb,1,1,1\nc,2,2,2")


def test_a_class_listed_twice_is_refused(tmp_path):
    with pytest.raises(UserError, match="line 3: the class 'a' is listed twice"):
        classes_of(tmp_path, "classes.txt", "a\nb\na")
