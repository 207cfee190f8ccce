"""A file that could speak of the images is read, or it stops the command by name."""

import json

import numpy as np
import pytest

from tests.data.layouts import samples
from tests.data.layouts.samples import PARTS, SAMPLES, SORTED, each, lines, mask, photos
from tests.data.making import encode, write_folder
from towers.data.io.options import Reading
from towers.data.layouts import open_dataset
from towers.errors import UserError

LABELS = list(PARTS.values())
DAYS = {
    f"{('monday', 'tuesday')[n < 6]}/{name}.png": samples.photo(n) for n, name in enumerate(PARTS)
}
SPARSE = photos() | each("labels/{}.txt", samples.yolo, only_defects=True)


@pytest.fixture
def read(tmp_path):
    def read(files, kind=None, **options):
        return open_dataset(write_folder(tmp_path / "d", files), kind, reading=Reading(**options))

    return read


def labels_by_name(dataset):
    rows = [
        (n[-10:], k)
        for s in dataset.splits.values()
        for n, k in zip(s.names, s.labels, strict=True)
    ]
    return [label for _, label in sorted(rows)]


UNREAD = {
    "1.txt.*DOTA": each("labelTxt/{}.txt", lambda *_: "5 10 25 10 25 30 5 30 pit 0", True),
    "1.txt.*KITTI": each("kitti/{}.txt", lambda *_: "pit" + " 0.5" * 14, True),
    "1.mat.*MATLAB": each("truth/{}.mat", lambda *_: b"MATLAB 5.0", True),
    "1.ann.*called like an image": each("{}.ann", lambda *_: "defect at 5 10", True),
    "boxes.csv: a table of boxes": {
        "boxes.csv": "filename,class,xmin,ymin,xmax,ymax\npart01.png,pit,1,2,3,4"
    },
    "a.json: CreateML": {
        "a.json": '[{"image": "part01.png", "annotations": [{"coordinates": {}}]}]'
    },
    "a.xml: CVAT's XML for video": {"a.xml": "<annotations><track></track></annotations>"},
    "labels.xlsx: an Excel workbook": {"labels.xlsx": b"PK"},
    "truth/labels.json: it names images": {
        "truth/labels.json": json.dumps({f"{n}.png": k for n, k in PARTS.items()})
    },
    "bad.txt: it picks out": {"bad.txt": "part01.png\npart03.png"},
    "a/b/l.csv: it lists images": {
        "a/b/l.csv": lines(lambda n, bad: f"{n}.png {('ng', 'ok')[bad]} mono")
    },
    "annotations.json: it is empty": {"annotations.json": ""},
    "classes.txt: it is empty": {"classes.txt": "\n"},
    "data.yaml: it is empty": {"data.yaml": ""},
    "a.bak: COCO's JSON, under another suffix": {"a.bak": samples.coco()},
}


@pytest.mark.parametrize("base", [photos(), DAYS, SORTED], ids=["plain", "days", "sorted"])
@pytest.mark.parametrize("message", UNREAD)
def test_the_file_and_its_format_are_named(read, base, message):
    with pytest.raises(UserError, match=message) as caught:
        read(base | UNREAD[message])
    assert str(caught.value).count("\n") <= 3


@pytest.mark.parametrize("message", UNREAD)
def test_skipping_it_gives_no_label_by_default(read, message):
    with pytest.raises(UserError, match=message):
        read(DAYS | UNREAD[message], skip_bad=True)


@pytest.mark.parametrize("message", UNREAD)
def test_the_advice_to_name_the_layout_works(read, message):
    with pytest.raises(UserError, match="give --layout good_defect"):
        read(SORTED | UNREAD[message], "defect")
    assert labels_by_name(read({}, layout="good_defect")) == LABELS


@pytest.mark.parametrize("stray", [{"part00.mat": b"?"}, {"labels/lost.txt": samples.yolo("", 1)}])
def test_no_image_is_good_for_lack_of_a_file_while_one_is_unread(read, stray):
    with pytest.raises(UserError, match=next(iter(stray))):
        read(SPARSE | stray, layout="yolo")
    dataset = read({}, skip_bad=True)
    assert list(dataset.train.labels) == [1] * 6
    assert sum("its label may lie in" in line for line in dataset.findings.skipped) == 6


@pytest.mark.parametrize(
    "files",
    [
        {"MD5SUMS": lines(lambda name, _: f"{hash(name):x}  {name}.png")},
        {"about.csv": lines(lambda name, bad: f"{name}.png,50,Ann", "file,width,author")},
        {"all.txt": lines(lambda name, _: f"{name}.png")},
        {
            "train.py": "print('part01.png')",
            "runs/a/run.json": "{}",
            "runs/a/split.csv": "part01.png,bad",
        },
        each("{}.txt", lambda *_: "A steel plate under a lamp."),
        {"info.json": '{"version": 2}', "requirements.txt": "numpy\npillow"},
    ],
)
@pytest.mark.parametrize("base", [DAYS, SORTED], ids=["days", "sorted"])
def test_harmless_files_are_only_listed(read, base, files):
    dataset = read(base | files)
    assert (len(dataset.train), set(dataset.findings.unused)) == (12, set(files))


def test_a_cameras_data_is_harmless_beside_a_sure_label(read):
    assert len(read(SORTED | each("{}.json", lambda *_: '{"gain": 2, "lamp": "ring"}')).train) == 12


def test_a_checkout_has_no_classes_and_the_advice_works(read):
    files = photos("src/data/images/{name}.png") | {"doc/overview.png": samples.photo(99)}
    rows = lines(lambda name, bad: f"images/{name}.png  {bad}.0   mono")
    with pytest.raises(UserError, match=r"(?s)doc is seldom a class.*src/data/labels\.csv"):
        read(files | {"src/data/labels.csv": rows})
    assert labels_by_name(read({"src/data/labels.csv": f"image label type\n{rows}"})) == LABELS


@pytest.mark.parametrize("written", ["{}.jpg", "img_{}"])
def test_a_list_with_near_names_is_blamed_once(read, written):
    rows = lines(lambda name, bad: f"{written.format(name)},{bad}", "image,label")
    with pytest.raises(UserError, match=r"parts\.csv.*nearest.*images/part00\.png") as caught:
        read(photos() | {"parts.csv": rows})
    assert str(caught.value).count("\n") <= 1


def test_many_problems_take_few_lines(read):
    files = {f"{('good', 'bad')[n % 2]}/{n}.png": b"?" for n in range(200)} | {
        "x/a.png": samples.photo(0)
    }
    with pytest.raises(
        UserError, match=r"(?s)201 problems.*neither a folder.*more of these"
    ) as caught:
        read(files)
    assert str(caught.value).count("\n") <= 14


@pytest.mark.parametrize("layout", ["yolo", "labelme", "voc"])
def test_a_lost_annotation_is_never_good(read, layout):
    files = {n: c for n, c in SAMPLES[layout].items() if "part03" not in n or n.endswith(".png")}
    with pytest.raises(UserError, match=r"part03\.png: it has no annotation file"):
        read(files)
    assert labels_by_name(read({}, skip_bad=True)) == LABELS[:3] + LABELS[4:]


def test_escaped_names_find_their_images(read):
    files = {
        name.replace("images/part", "images/pièce ").replace(
            "labels/part", "labels/pi%C3%A8ce%20"
        ): c
        for name, c in SPARSE.items()
    }
    assert list(read(files).train.labels) == LABELS


def test_skip_bad_leaves_out_all_rows_of_an_image(read):
    files = photos() | {"m/blank.png": mask("", 0)}
    rows = "image,mask\npart00.png,m/blank.png\npart01.png,m/blank.png\npart01.png,m/gone.png"
    assert read(files | {"l.csv": rows}, "defect", skip_bad=True).train.names == [
        "images/part00.png"
    ]


@pytest.mark.parametrize("blank_masks", [False, True])
def test_boxes_beside_masks_make_defects_too(read, blank_masks):
    files = dict(SAMPLES["cvat"]) | each(
        "Annotations/{}.xml", lambda n, _: samples.voc(n, n == "part00")
    )
    lost = [
        f"SegmentationClass/{name}.png" for name, bad in PARTS.items() if not (bad or blank_masks)
    ]
    source = read({n: c for n, c in files.items() if n not in lost}, "defect").train
    assert (list(source.labels), source.lacks_mask(0)) == ([1, *LABELS[1:]], True)


def test_a_mask_that_an_export_denies_is_named(read):
    with pytest.raises(UserError, match=r"masks/part00\.png: a mask that marks an image without"):
        read(SAMPLES["coco"] | {"masks/part00.png": mask("", 1)})


@pytest.mark.parametrize(
    ("kind", "folder"), [("defect", "defect/Drawn"), ("classification", "Drawn")]
)
@pytest.mark.parametrize("format", ["BMP", "JPEG"])
def test_masks_are_told_from_photos_by_their_pixels(read, kind, folder, format):
    drawn = {f"{folder}/m{n}.bmp": encode(np.roll(samples.PIT, n) * 255, format) for n in range(6)}
    with pytest.raises(UserError, match=r"Drawn/m0\.bmp: it is taken for a photo"):
        read(SORTED | drawn, kind)


def test_a_photo_is_never_a_mask(read):
    files = photos("{name}.jpg") | each("{}.png", mask) | {"part00.png": samples.photo(99)}
    with pytest.raises(UserError, match=r"part00\.png: it is named like a mask"):
        read(files)


def test_silhouettes_alone_are_photos(read):
    files = {name: encode(np.roll(samples.PIT, n) * 255) for n, name in enumerate(SORTED)}
    assert len(read(files).train) == 12


def test_anomalibs_folders_and_numbered_masks(read):
    files = {
        n.replace("good/", "normal_dir/").replace("defect/", "abnormal_dir/"): c
        for n, c in SORTED.items()
    }
    source = read(files | {f"mask_dir/mask{n}.png": mask("", 1) for n in range(1, 12, 2)}).train
    assert [source.known(i).has_mask for i in range(12)] == list(source.labels) == [1] * 6 + [0] * 6


def test_a_few_empty_masks_count_as_none(read):
    dataset = read(SAMPLES["good_defect"] | {"masks/part01.png": mask("", 0)})
    assert (labels_by_name(dataset), dataset.train.lacks_mask(0)) == (LABELS, True)
    assert any("empty mask" in note and "part01" in note for note in dataset.notes)
    with pytest.raises(UserError, match="is empty, but"):
        read({"masks/part03.png": mask("", 0)})


@pytest.mark.parametrize(
    "files",
    [
        {"splits/train.txt": "\n".join(list(PARTS)[:10]), "splits/test.txt": "part10\npart11"},
        {"test.txt": "good/part10.png\ndefect/part11.png"},
        {
            "meta/split.csv": lines(
                lambda n, _: f"{n}.png,{'test' if n > 'part09' else 'train'}", "file,set"
            )
        },
    ],
)
def test_a_split_beside_folders_is_used(read, files):
    assert read(SORTED | files).test.names == ["defect/part11.png", "good/part10.png"]


def test_lists_that_split_differently_are_refused(read):
    with pytest.raises(UserError, match=r"b/val\.txt: it puts images into other splits"):
        read(SORTED | {"a/test.txt": "part10\npart11", "b/val.txt": "part10"})


def test_yolos_path_leaves_a_sibling_set_alone(read):
    files = {f"{top}/{name}": c for top in ("one", "two") for name, c in SPARSE.items()}
    settings = "path: /home/ann/sets/two\ntrain: images\nnames: [pit]"
    assert read(files | {"two.yaml": settings}).train.names == [f"two/{n}" for n in photos()]
    with pytest.raises(UserError, match=r"one\.yaml and two\.yaml give different"):
        read({"one.yaml": settings.replace("two", "one")})


def test_settings_without_names_keep_their_split(read):
    files = {f"{top}/{name}": c for top in "ab" for name, c in SPARSE.items()}
    dataset = read(files | {"data.yaml": "train: a/images\nval: b/images\nnc: 2"}, "segmentation")
    assert (len(dataset.val), dataset.class_names) == (12, ("background", "class_0", "class_1"))


def test_an_export_without_images_is_named(read):
    with pytest.raises(UserError, match=r"a\.json lists no image"):
        read(photos() | {"a.json": '{"images": [], "annotations": [], "categories": []}'})


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (SPARSE | {"unsorted/a.png": samples.photo(99)}, "nothing in its folder is annotated"),
        (SPARSE | {"images/copy.png": samples.photo(1)}, r"a copy of images/part01\.png"),
        (SPARSE | {"labels_2.zip": b"PK"}, r"labels_2\.zip: it may hold labels"),
        (SPARSE | {"prediction_project/a/bad.txt": "part00.png"}, "it picks out"),
        (
            SPARSE | {"a/classes.txt": "pit\ncut", "b/classes.txt": "cut\npit"},
            "other classes than a/",
        ),
        (
            photos("{name}.png") | {"l.csv": "part00.png,ok\nday2/part01.png,ng"},
            "folder day2 does not",
        ),
        ({f"{n[:6]}/{n[-5]}{n}": c for n, c in DAYS.items()}, "either could be the classes"),
    ],
)
def test_what_would_be_misread_is_refused(read, files, message):
    with pytest.raises(UserError, match=message):
        read(files)


@pytest.mark.parametrize(
    "files",
    [
        {"calibration.txt": "800 0 320 0 800 240 0 0 1", "test_plan.xlsx": b"PK"},
        {
            "models/defect_classifier.h5": b"?",
            "runs/detect/predict/labels/part00.txt": "0 .5 .5 .1 .1",
        },
    ],
)
def test_a_projects_other_files_stop_nothing(read, files):
    assert labels_by_name(read(SORTED | files)) == LABELS


def test_a_test_split_without_annotations_is_not_good(read):
    withheld = json.dumps(json.loads(samples.coco()) | {"annotations": []})
    files = photos("train/{name}.png") | photos("test/{name}.png")
    assert list(read(files | {"train/a.json": samples.coco(), "test/a.json": withheld}).splits) == [
        "train"
    ]
