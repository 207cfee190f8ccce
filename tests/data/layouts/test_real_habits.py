"""Lists, masks and folders as people really make them: read as meant, or the doubt is named."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.data.making import blot, class_list, encode, labelled, mask_file, picture, write_folder
from tests.data.splits.test_splits import Listed
from towers.data.io.options import Reading
from towers.data.layouts import open_dataset
from towers.data.scan.sizes import measure_sizes
from towers.data.source import Dataset
from towers.data.splits.drawing import split_dataset
from towers.errors import UserError

MARKED, BLANK = mask_file(), mask_file(0)


@pytest.fixture
def read(tmp_path):
    def read(files, kind="defect", **options):
        return open_dataset(write_folder(tmp_path / "d", files), kind, reading=Reading(**options))

    return read


def table(header, *rows, encoding="utf-8"):
    lines = [header, *(f"img/{i}.png,{row}" for i, row in enumerate(rows))]
    images = {f"img/{i}.png": picture(i) for i in range(len(rows))}
    return images | {"parts.csv": "\r\n".join(lines).encode(encoding)}


def noted(dataset, words):
    return any(words in note for note in dataset.notes)


@pytest.mark.parametrize(
    ("header", "good", "bad"),
    [
        *[(h, "TRUE", "FALSE") for h in ("is_ok", "OK?", "pass", "Good", "QC passed", "isGood")],
        *[(h, "0", "1") for h in ("not_ok", "NG", "has_defect", "failed", "label")],
        *[(h, "0", "1") for h in ("class", "target", "y")],
        ("Pass/Fail", "pass", "fail"),
        ("defect,rejected", "0,no", "1,yes"),
        ("ok", "OK", "NG"),
        ("is_ok", "y", "n"),
        ("kind", "good", "pit"),
        ("is_ok,label", "1,clean", "0,pit"),
    ],
)
def test_a_column_is_read_the_way_that_its_heading_says(read, header, good, bad):
    assert list(read(table(f"image,{header}", good, good, bad)).train.labels) == [0, 0, 1]


def test_beside_a_mask_a_label_may_be_the_kind(read):
    files = table("image,label,mask", "normal,", "pit,m/1.png", "burr,m/2.png")
    dataset = read(files | {"m/1.png": MARKED, "m/2.png": MARKED})
    assert (list(dataset.train.labels), dataset.kind_names) == ([0, 1, 1], ("burr", "pit"))


def test_a_list_without_a_header_says_how_it_was_taken(read):
    assert noted(read(table("", "TRUE", "FALSE")), "head that column is_ok")


@pytest.mark.parametrize(
    "header", ["image,result", "image,Pass/Fail", "image,is_flawless", "Bild,Ergebnis"]
)
@pytest.mark.parametrize("cells", ["10", ("TRUE", "FALSE")])
def test_flags_under_an_unknown_heading_are_refused(read, header, cells):
    with pytest.raises(UserError, match=f"{header.split(',')[1]}' does not say.*is_ok"):
        read(table(header, *cells))


@pytest.mark.parametrize(
    ("header", "rows"), [("defect,rejected", ("1,1", "1,0")), ("ok,passed", ("1,yes", "0,yes"))]
)
def test_a_second_verdict_must_agree(read, header, rows):
    with pytest.raises(UserError, match=r"line 3: the columns .* give different verdicts"):
        read(table(f"image,{header}", *rows))


def test_an_unused_column_is_named_though_it_begins_like_the_label(read):
    assert noted(read(table("image,label,shift", "1,1", "0,1")), "not used: 'shift'")


@pytest.mark.parametrize(
    ("encoding", "good", "bad"),
    [
        ("cp1252", "gut", "Größe"),
        ("cp1250", "dobry", "pęknięcie"),
        ("cp1251", "норма", "скол"),
        ("gb2312", "ok", "气孔"),
        ("big5", "良品", "刮痕"),
        ("cp949", "정상", "불량"),
        ("cp932", "良品", "キズ"),
    ],
)
def test_lists_in_other_encodings(read, encoding, good, bad):
    dataset = read(table("image,label", *[good, bad] * 6, encoding=encoding), "classification")
    assert set(dataset.class_names) == {good, bad}
    assert noted(dataset, "give --encoding")


def test_the_encoding_can_be_given(read):
    files = table("image,label", "ok", "ρωγμή", encoding="cp1253")
    assert read(files, "classification", encoding="cp1253").class_names == ("ok", "ρωγμή")
    with pytest.raises(UserError, match="no encoding 'greek!x'"):
        read(files, "classification", encoding="greek!x")


@pytest.mark.parametrize("cell", ["#N/A", "#REF!", "#NV", "#DIV/0!", "NaN", "n/a", "NA", "-", ""])
def test_no_value_is_no_class(read, cell):
    with pytest.raises(UserError, match=r"parts.csv, line 3: expected an image and its label"):
        read(table("image,label", "pit", cell, "none"), "classification")


@pytest.mark.parametrize(
    ("names", "labels"),
    [("Surface types\nclean\npit", "01"), ("Typen\nclean\npit", "01"), ("All types\na\nb", "ab")],
)
def test_a_title_never_shifts_the_classes(read, names, labels):
    with pytest.raises(UserError, match="could be a title or a class"):
        read(table("image,label", *labels) | {"labels.txt": names}, "classification")


@pytest.mark.parametrize(("column", "cell"), [("group", "S1"), ("split", "test")])
def test_merged_cells_are_named(read, column, cell):
    with pytest.raises(UserError, match=f"line 3, 4: the {column} is blank"):
        read(table(f"image,label,{column}", f"0,{cell}", "0,", "1,"))


def test_an_unused_column_says_how_to_group_by_it(read):
    dataset = read(table("image,label,lot", "0,S1", "1,S1"))
    assert noted(dataset, "not used: 'lot'. To keep rows that share a value in one split")


@pytest.mark.parametrize(
    ("name", "start", "given"),
    [
        ("all.csv", "old_name/", ""),
        ("lists/train.csv", "", ""),
        ("lists/a.csv", "../", "lists/a.csv"),
    ],
)
def test_paths_may_start_one_folder_up(tmp_path, name, start, given):
    rows = f"{start}img/0.png,0\n{start}img/1.png,1"
    root = write_folder(tmp_path, {"img/0.png": picture(0), "img/1.png": picture(1), name: rows})
    assert open_dataset(f"{root}/{given}", "defect").train.names == ["img/0.png", "img/1.png"]


@pytest.mark.parametrize(
    "masks",
    [
        ("binary_masks_png/a.png",),
        ("Ground Truth (final)/a_mask.png",),
        ("masks/mask_a.png",),
        ("masks/a_1.png", "masks/a_2.png"),
        ("masks/a/0.png", "masks/a/1.png"),
        ("masks/pit/a.png", "masks/burr/a.png"),
        ("mask_pit/a.png", "mask_burr/a.png"),
        ("images/a_mask1.png", "images/a_mask_2.png"),
    ],
)
def test_masks_are_paired_and_joined_and_images_without_one_are_good(read, masks):
    parts = (
        [blot(255)] if len(masks) == 1 else [blot(255) * (np.arange(10) % 2 == k) for k in (0, 1)]
    )
    files = {name: encode(part) for name, part in zip(masks, parts, strict=True)}
    files |= {"images/a.jpg": picture(0), "images/b.jpg": picture(1), "overlays/a.jpg": picture(2)}
    dataset = read(files)
    assert labelled(dataset) == {"train": {"images/a.jpg": "defect", "images/b.jpg": "good"}}
    np.testing.assert_array_equal(dataset.train.get(0)["mask"], blot())
    assert noted(dataset, "1 images have no mask file, and count as good")


def test_a_smaller_mask_is_resized_without_mixing_classes(read):
    mask = blot(2)[::2, ::2]
    dataset = read({"images/a.jpg": picture(0), "masks/a.png": encode(mask)}, "segmentation")
    np.testing.assert_array_equal(dataset.train.get(0)["mask"], mask.repeat(2, 0).repeat(2, 1))
    assert noted(dataset, "resized")


def test_an_ignored_strip_is_no_defect(read):
    masks = blot(1), blot(0)
    for mask in masks:
        mask[:, :2] = 255
    files = {f"{i}_mask.png": encode(mask) for i, mask in enumerate(masks)}
    source = read(files | {"0.jpg": picture(0), "1.jpg": picture(1)}).train
    assert list(source.labels) == [1, 0]
    np.testing.assert_array_equal(source.get(0)["mask"], blot())
    assert [source.get(i)["ignored"].sum() for i in (0, 1)] == [24, 24]


@pytest.mark.parametrize(
    ("values", "names", "kinds"),
    [
        ((1, 2), "", ("value_1", "value_2")),
        ((100, 200), "", ("value_100", "value_200")),
        ((1, 2), "background\npit\nburr", ("pit", "burr")),
        ((1, 2), "pit\nburr", ("pit", "burr")),
        ((1, 255), "", ()),
    ],
)
def test_mask_values_are_kinds(read, values, names, kinds):
    files = {f"{i}_mask.png": mask_file(value) for i, value in enumerate(values)}
    dataset = read(files | {"0.jpg": picture(0), "1.jpg": picture(1)} | class_list(names))
    sample = dataset.train.get(1)
    assert dataset.kind_names == kinds
    np.testing.assert_array_equal(sample["mask"], blot(), strict=True)
    np.testing.assert_array_equal(sample.get("kind_mask", 0), blot(2) if kinds else 0)


def test_cvats_colours_are_classes_and_its_object_masks_are_no_photos(read):
    colour = encode((blot()[..., None] * (51, 221, 255)).astype(np.uint8))
    files = {"JPEGImages/a.jpg": picture(0), "SegmentationClass/a.png": colour}
    files |= {
        "SegmentationObject/a.png": MARKED,
        "SegmentationClassVisualization/a.jpg": picture(1),
    }
    names = "# label:color_rgb:parts:actions\nBurr:51,221,255::\nbackground:0,0,0::\n"
    dataset = read(files | {"labelmap.txt": names}, "segmentation")
    assert (dataset.class_names, len(dataset.train)) == (("background", "Burr"), 1)
    np.testing.assert_array_equal(dataset.train.get(0)["mask"], blot())


def kind_folders():
    """As in magnetic tile, a few of the defects' folders hold an empty mask too."""
    files = {}
    for number, folder in enumerate(["Free"] * 30 + ["Pit", "Burr", "Stain"] * 5):
        is_good = number < 33
        files[f"{folder}/{number}.jpg"] = picture(number)
        files[f"{folder}/{number}.png"] = BLANK if is_good else MARKED
    return files


def test_folders_that_cannot_be_parts_are_kinds(read):
    dataset = split_dataset(read(kind_folders()), seed=0, val_fraction=0.1)
    assert dataset.kind_names == ("Burr", "Pit", "Stain")
    for source in dataset.splits.values():
        assert {source.known(i).kind for i in range(len(source))} == {-1, 0, 1, 2}
    sizes = measure_sizes(dataset.test)
    assert (sizes.areas.tolist(), sizes.lengths[0], sizes.images[0].tolist()) == (
        [20] * 3,
        5,
        [12, 10],
    )


def test_a_model_of_good_parts_keeps_mvtecs_split(read):
    files = {f"train/good/{i}.png": picture(i) for i in range(10)}
    files |= {"test/good/0.png": picture(10), "test/cut/0.png": picture(11)}
    dataset = split_dataset(read(files, good_only=True), seed=0, val_fraction=0.2)
    labels = {split: source.labels.tolist() for split, source in dataset.splits.items()}
    assert labels == {"train": [0] * 8, "val": [0] * 2, "test": [1, 0]}
    assert not noted(dataset, "Warning")


def test_a_model_of_good_parts_takes_a_plain_folder(read):
    dataset = read({"a.png": picture(0), "b.png": picture(1)}, good_only=True)
    assert (list(dataset.train.labels), noted(dataset, "All images count as good")) == (
        [0, 0],
        True,
    )


@given(st.lists(st.sets(st.integers(0, 1), min_size=1), min_size=3, max_size=9), st.integers(0, 9))
def test_a_drawn_split_has_each_class_that_three_groups_have(groups, seed):
    samples = [(label, f"g{n}") for n, labels in enumerate(groups) for label in labels]
    source = Listed(*zip(*samples, strict=True))
    result = split_dataset(Dataset(train=source), seed=seed, val_fraction=0.1)
    spare = {label for label in (0, 1) if sum(label in labels for labels in groups) >= 3}
    assert set(result.train.labels) == set(source.labels)
    for split in ("val", "test") if spare else ():
        assert spare <= set(result.splits[split].labels)


def test_a_class_that_fills_one_group_is_refused():
    source = Listed([0] * 12 + [1] * 6, ["clean"] * 12 + list("abcdef"))
    with pytest.raises(UserError, match=r"12 samples of class 'good'.* groups clean"):
        split_dataset(Dataset(train=source, class_names=("good", "defect")), seed=0, val_fraction=0)


def test_bad_files_are_listed_and_can_be_skipped(read):
    files = table("image,label", 0, 1, 0, 1) | {"img/0.png": picture(0)[:60]}
    del files["img/3.png"]
    with pytest.raises(UserError, match=r"(?s)3\.png does not.*0\.png: the image is.*--skip_bad"):
        read(files)
    dataset = read(files, skip_bad=True)
    assert (dataset.train.names, len(dataset.findings.skipped)) == (["img/1.png", "img/2.png"], 2)


def test_a_layout_of_ones_own(read, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import towers\n"
        "def read(files, listing):\n"
        "    for name in files.names:\n"
        "        listing.add(name, label=name[:2], group=name[3])\n"
        "BY_NAME = towers.Layout('by_name', read)\n"
    )
    files = {"OK_a.png": picture(0), "NG_a.png": picture(1)}
    dataset = read(files, layout=f"{tmp_path}/mine.py:BY_NAME")
    assert labelled(dataset) == {"train": {"NG_a.png": "defect", "OK_a.png": "good"}}
    assert (dataset.layout, dataset.train.groups) == ("by_name", ["a", "a"])
