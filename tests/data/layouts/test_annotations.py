"""The exports of labelling tools give the masks that those tools draw."""

import base64
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pycocotools import mask as coco

from tests.data.making import encode, guess_kind, labelled, pixels, write_folder
from towers.data.io import shapes
from towers.data.io.documents import parse_json, parse_xml, parse_yaml
from towers.data.io.options import Reading
from towers.data.layouts import open_dataset
from towers.data.tools.prepare import prepare
from towers.errors import UserError

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")

SIZE = (40, 50)
BOX = np.zeros(SIZE, np.uint8)
BOX[10:30, 5:25] = 1
SQUARE = [5, 10, 25, 10, 25, 30, 5, 30]


def photo(seed=0):
    return encode(pixels(seed, SIZE))


def coco_file(*annotations, images=("a.png", "b.png")):
    rows = [{"id": i, "file_name": n, "height": 40, "width": 50} for i, n in enumerate(images)]
    categories = [
        {"id": 0, "name": "project", "supercategory": "none"},
        {"id": 1, "name": "pit", "supercategory": "project"},
        {"id": 2, "name": "Riß", "supercategory": "project"},
    ]
    marks = [{"image_id": 0, "category_id": 1, **one} for one in annotations]
    document = {"images": rows, "categories": categories, "annotations": marks}
    return json.dumps(document, ensure_ascii=False)


def labelme_file(*shapes, **more):
    marks = [{"label": "pit", "shape_type": form, "points": p, **rest} for form, p, rest in shapes]
    return json.dumps({"shapes": marks, "imagePath": "..\\old\\a.png", **more})


def voc_file(name="pit"):
    sides = "<xmin>6</xmin><ymin>11.0</ymin><xmax>25</xmax><ymax>30</ymax>"
    return (
        '<?xml version="1.0" encoding="utf-8"?><annotation><filename>old.jpg</filename>'
        f"<object><name>{name}</name><bndbox>{sides}</bndbox></object></annotation>"
    )


def rle(mask):
    return coco.encode(np.asfortranarray(mask))["counts"].decode()


@pytest.fixture
def read(tmp_path):
    def read(files, kind="defect", images=("a.png", "b.png"), **options):
        files = {name: photo(i) for i, name in enumerate(images)} | files
        return open_dataset(write_folder(tmp_path / "d", files), kind, reading=Reading(**options))

    return read


RUNS = [210, *[20, 20] * 19, 20, 1010]
PATCH = {"mask": base64.b64encode(encode(np.full((20, 20), 255, np.uint8))).decode()}
FORMS = {
    "coco polygon": {"x.json": coco_file({"segmentation": [SQUARE]})},
    "coco box": {"x.json": coco_file({"segmentation": [], "bbox": [5, 10, 20, 20]})},
    "coco turned box": {
        "x.json": coco_file({"bbox": [5, 10, 20, 20], "attributes": {"rotation": 90.0}})
    },
    "coco runs": {"x.json": coco_file({"segmentation": {"size": SIZE, "counts": RUNS}})},
    "coco text": {"x.json": coco_file({"segmentation": {"size": SIZE, "counts": rle(BOX)}})},
    "yolo box": {"a.txt": "0 0.3 0.5 0.4 0.5\n", "classes.txt": "pit\n"},
    "yolo commas": {"a.txt": "0 0,3 0,5 0,4 0,5 0,9\r\n", "obj.names": "pit\n"},
    "yolo polygon": {
        "labels/a.txt": "0 .1 .25 .5 .25 .5 .75 .1 .75",
        "labels/b.txt": "",
        "data.yaml": "names:\n\t0: pit",
    },
    "labelme polygon": {
        "a.json": labelme_file(("polygon", [[5, 10], [24, 10], [24, 29], [5, 29]], {}))
    },
    "labelme box": {"a.json": labelme_file(("rectangle", [[24, 29], [5, 10]], {}))},
    "labelme mask": {"a.json": labelme_file(("mask", [[5, 10], [24, 29]], PATCH))},
    "voc": {"Annotations/a.xml": voc_file()},
}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_mask(read, form, encoding):
    files = {name: text.encode(encoding) for name, text in FORMS[form].items()}
    dataset = read(files)
    assert dataset.findings.layout == form.split()[0]
    assert labelled(dataset) == {"train": {"a.png": "defect", "b.png": "good"}}
    np.testing.assert_array_equal(dataset.train.get(0)["mask"], BOX, strict=True)
    is_box = "box" in form or form in ("voc", "yolo commas")
    assert any("filled boxes" in note for note in dataset.notes) == is_box
    classes = read(files, "segmentation")
    assert classes.class_names[:2] == ("background", "pit")
    assert [classes.train.get(i)["mask"].sum() for i in (0, 1)] == [400, 0]


@pytest.mark.parametrize(
    ("form", "points", "area"),
    [
        ("circle", [[25, 20], [25, 30]], 349),
        ("point", [[25, 20]], 97),
        ("line", [[10, 20], [40, 20]], 310),
        ("linestrip", [[10, 20], [25, 20], [40, 20]], 310),
        ("oriented_rectangle", [[5, 10], [24, 10], [24, 29], [5, 29]], 400),
    ],
)
def test_labelmes_other_shapes_have_its_areas(read, form, points, area):
    assert read({"a.json": labelme_file((form, points, {}))}).train.get(0)["mask"].sum() == area


def test_a_labelme_file_may_carry_its_image(read):
    data = base64.b64encode(photo()).decode()
    files = {"c.json": labelme_file(("point", [[9, 9]], {}), imageData=data)}
    image = read(files, images=()).train.get(0)["image"]
    np.testing.assert_array_equal(image[..., 0], pixels(0, SIZE))


@given(st.integers(0, 2**32), st.floats(0, 1))
def test_run_lengths_agree_with_pycocotools(seed, share):
    mask = (np.random.default_rng(seed).random(SIZE) < share**4).astype(np.uint8)
    found = shapes.runs(np.append(SIZE, shapes.run_lengths(rle(mask))), SIZE)[1]
    np.testing.assert_array_equal(found, mask)


@given(st.integers(0, 2**32))
def test_polygons_agree_with_pycocotools(seed):
    points = np.random.default_rng(seed).uniform(-10, 60, (6, 2))
    drawing = shapes.Drawing([shapes.Shape("pit", "polygon", points)])
    expected = coco.decode(coco.frPyObjects([points.ravel().tolist()], *SIZE))[..., 0]
    assert np.sum(drawing.mask(SIZE, {"pit": 1}) != expected) <= 0.005 * expected.sum()


@pytest.mark.parametrize(
    ("file", "image"),
    [
        ("{}/_annotations.coco.json", "{}/{}"),
        ("{}/_annotations.coco.json", "{}/images/{}"),
        ("annotations/instances_{}.json", "images/{}/{}"),
        ("annotations/instances_{}2017.json", "{}2017/{}"),
    ],
)
def test_coco_finds_each_splits_own_images(read, file, image):
    text = coco_file({"segmentation": [SQUARE]})
    expected = {
        split: {image.format(split, "a.png"): "defect", image.format(split, "b.png"): "good"}
        for split in ("train", "val")
    }
    images = [*expected["train"], *expected["val"]]
    assert labelled(read({file.format(s): text for s in expected}, images=images)) == expected


def test_a_name_may_have_its_accents_apart_and_escaped(read):
    text = coco_file({"bbox": [1, 1, 2, 2]}, images=("e\\u0301.png",)).replace("\\\\", "\\")
    assert read({"x.json": text}, images=("é.png",)).train.names == ["é.png"]


def test_yolos_settings_give_the_splits_and_names(read, tmp_path):
    settings = "path: C:/x\ntrain: ../one/images\nval: [lists/v.txt]\nnames: [no, 'on']\n"
    files = {"one/labels/a.txt": "1 .3 .5 .4 .5", "two/labels/a.txt": "0 .3 .5 .4 .5"}
    files |= {"data.yaml": settings, "lists/v.txt": "./two/images/a.png\n"}
    dataset = read(files, images=("one/images/a.png", "two/images/a.png"))
    assert (dataset.train.names, dataset.val.names) == (["one/images/a.png"], ["two/images/a.png"])
    assert dataset.kind_names == ("no", "on")
    assert guess_kind(tmp_path / "d") == "defect"
    with pytest.raises(UserError, match=r"looks like defect data \(YOLO\)"):
        read({"train/images/a.png": photo(), "one/images/a.png": photo()}, "classification", ())


def test_categories_are_kinds_and_survive_prepare(read, tmp_path):
    small = {"category_id": 2, "bbox": [30, 0, 4, 4]}
    dataset = read({"x.json": coco_file({"segmentation": [SQUARE]}, small)})
    prepare(tmp_path / "d", tmp_path / "records")
    for data in (dataset, open_dataset(tmp_path / "records", "defect")):
        sample = data.train.get(0)
        assert (data.kind_names, sample["kind"], data.train.get(1)["kind"]) == (
            ("pit", "Riß"),
            0,
            -1,
        )
        assert np.bincount(sample["kind_mask"].ravel()).tolist() == [1584, 400, 16]
        assert np.bincount(sample["mask"].ravel()).tolist() == [1584, 416]


def test_layouts_of_one_rank_must_agree(read):
    assert "fits too" in read(FORMS["coco box"] | FORMS["voc"]).notes[-1]
    other = {"b.xml": voc_file()}
    with pytest.raises(UserError, match=r"(?s)disagree.*--layout coco.*--layout voc.*b\.png"):
        read(other)
    assert list(read(other, layout="voc").train.labels) == [1, 1]
    assert list(read(other, layout="COCO").train.labels) == [1, 0]
    with pytest.raises(UserError, match=r"not in the layout yolo.*fit: coco, voc"):
        read(other, layout="yolo")


def test_annotations_outrank_folders(read):
    images = ("good/a.png", "defect/b.png")
    dataset = read({"x.json": coco_file({"bbox": [1, 1, 2, 2]}, images=images)}, images=images)
    assert labelled(dataset) == {"train": {"good/a.png": "defect", "defect/b.png": "defect"}}
    assert "--layout good_defect" in dataset.notes[-1]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"x.json": coco_file()[:-9]}, "x.json: it is not whole JSON"),
        ({"x.json": coco_file({"category_id": 7})}, "annotation 1: no category has the id 7"),
        ({"x.json": coco_file({"bbox": [1, 1, 1e9, 1]})}, "far outside"),
        ({"x.json": coco_file({"bbox": [60, 60, 5, 5]})}, "lie outside it"),
        ({"x.json": coco_file({"segmentation": {"size": SIZE, "counts": [5]}})}, "does not fill"),
        ({"x.json": coco_file(images=("../outside.png",))}, "outside.png does not exist"),
        ({"a.txt": "0 5 10 20 20"}, "a.txt: line 1: its numbers look like pixels"),
        ({"a.txt": "3 .3 .5 .4 .5", "data.yaml": "names: [pit]"}, "the class is '3'"),
        ({"a.json": labelme_file(("blob", [], {}))}, "shape 1: the type 'blob' is unknown"),
        ({"a.xml": voc_file("")}, "a.xml: object 1: it has no <name>"),
    ],
)
def test_faults_are_named(read, tmp_path, files, message):
    (tmp_path / "outside.png").write_bytes(photo())
    with pytest.raises(UserError, match=message):
        read(files)


def test_an_image_with_a_damaged_annotation_is_skipped_and_never_good(read):
    dataset = read(FORMS["labelme box"] | {"b.json": "{"}, skip_bad=True)
    assert dataset.train.names == ["a.png"]
    assert dataset.findings.skipped[0].startswith("b.json")


@pytest.mark.parametrize(
    ("parse", "text", "message"),
    [
        (parse_json, "[" * 65 + "]" * 65, "limit of 64"),
        (parse_yaml, "[" * 65 + "]" * 65, "limit of 64"),
        (parse_xml, "<a>" * 65 + "</a>" * 65, "limit of 64"),
        (parse_yaml, "a: b\n" * 60_000, "limit of 256 KiB"),
        (parse_xml, '<!DOCTYPE a [<!ENTITY b "c">]><a>&b;</a>', "never expanded"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_limits(parse, text, message):
    with pytest.raises(UserError, match=message):
        parse(text)


def test_documents_are_plain_data():
    assert parse_yaml("a: !!python/object/apply:int ['1']") == {"a": ["1"]}
    assert parse_json(json.dumps(['\\"' + "[" * 99])) == ['\\"' + "[" * 99]


@given(st.sampled_from(sorted(FORMS)), st.data())
def test_a_changed_file_is_read_or_refused_in_words(tmp_path_factory, form, data):
    name, text = data.draw(st.sampled_from(sorted(FORMS[form].items())))
    start = data.draw(st.integers(0, len(text)))
    put = st.sampled_from(["", "null", "-1", "1e999", "[]", "{}", '"', "NaN", "9" * 400, "\n", "<"])
    text = text[:start] + data.draw(put) + text[start + data.draw(st.integers(0, 6)) :]
    files = {"a.png": photo(), "b.png": photo(1)} | FORMS[form] | {name: text}
    try:
        source = open_dataset(write_folder(tmp_path_factory.mktemp("d"), files), "defect").train
    except UserError:
        return
    for index, label in enumerate(source.labels):
        assert source.get(index)["mask"].any() == label


SORTED = ("defect/a.png", "defect/b.png", "good/c.png")


@pytest.mark.parametrize(
    "files",
    [
        {"a.json": coco_file({"bbox": [5, 10, 20, 20]}, images=SORTED)},
        {"defect/a.txt": "0 .5 .5 .2 .2", "defect/b.txt": ""},
    ],
)
def test_an_image_without_shapes_in_a_defect_folder_is_defective(read, files):
    source = read(files, images=SORTED).train
    assert (list(source.labels), source.lacks_mask(1)) == ([1, 1, 0], True)
    assert read(files, "segmentation", SORTED).train.names == ["defect/a.png", "good/c.png"]


def test_a_folder_of_all_images_gives_no_verdict(read):
    images = ("defects/a.png", "defects/b.png")
    dataset = read({"a.json": coco_file({"bbox": [5, 10, 20, 20]}, images=images)}, images=images)
    assert list(dataset.train.labels) == [1, 0]


def flagged(**flags):
    drawn = labelme_file(("rectangle", [[5, 10], [24, 29]], {}))
    return {"a.json": drawn, "b.json": labelme_file(flags=flags)}


@pytest.mark.parametrize(
    ("flags", "label"),
    [({"defect": True}, 1), ({"pit": True}, 1), ({"ok": True, "defect": False}, 0)],
)
def test_labelmes_flags_give_the_verdict(read, flags, label):
    source = read(flagged(**flags)).train
    assert (source.labels[1], source.lacks_mask(1)) == (label, bool(label))


def test_unclear_flags_are_named(read):
    with pytest.raises(UserError, match=r"b\.json: images without shapes have the tags 'dent'"):
        read(flagged(dent=True))
    assert list(read(flagged(dent=True), layout="labelme").train.labels) == [1, 0]
    with pytest.raises(UserError, match=r"b\.json: the tags of b\.png say both"):
        read(flagged(ok=True, NG=True))
