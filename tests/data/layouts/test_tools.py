"""CVAT's XML, Label Studio, VIA, Supervisely, Hugging Face and Roboflow's one-hot lists."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.data.layouts import samples
from tests.data.layouts.samples import PIT, SAMPLES, cvat, label_studio, photos, supervisely, via
from tests.data.making import labelled, write_folder
from towers.data.io.options import Reading
from towers.data.layouts import open_dataset
from towers.errors import UserError

LABELS = list(samples.PARTS.values())
PERCENT = [[10, 25], [50, 25], [50, 75], [10, 75]]
# The pit, as label-studio-converter 0.0.59 packs it.
BRUSH = [
    0,
    0,
    31,
    64,
    57,
    27,
    255,
    7,
    227,
    *[0, 201, 255, 249, 220, 3, 39, 255, 231, 112, 12, 159, 255, 157, 192, 50, 127, 254, 119] * 4,
]
BRUSH += [
    0,
    201,
    255,
    249,
    220,
    3,
    39,
    255,
    231,
    112,
    12,
    159,
    255,
    157,
    192,
    50,
    127,
    255,
    8,
    51,
    0,
    0,
]


def exported(content, name="export.json"):
    return photos() | {name: content if isinstance(content, str) else json.dumps(content)}


def from_cvat(shape, blank=""):
    return exported(cvat(shape, blank), "annotations.xml")


@pytest.fixture
def read(tmp_path):
    def read(files, kind="defect", **options):
        return open_dataset(write_folder(tmp_path / "d", files), kind, reading=Reading(**options))

    return read


FORMS = {
    **{
        name: SAMPLES[name]
        for name in ("cvat_xml", "via", "label_studio", "supervisely", "hf_objects")
    },
    "cvat_xml box": from_cvat(
        '<box label="pit" xtl="5" ytl="10" xbr="25" ybr="30" rotation="90"/>'
    ),
    "cvat_xml mask": from_cvat(
        '<mask label="pit" rle="20, 400" left="5" top="9" width="20" height="21"/>'
    ),
    "via polygon": exported(
        via(name="polygon", all_points_x=[5, 25, 25, 5], all_points_y=[10, 10, 30, 30])
    ),
    "via project": exported({"_via_settings": {}, "_via_img_metadata": via()}),
    "via version 1": exported(
        {n: one | {"regions": dict(enumerate(one["regions"]))} for n, one in via().items()}
    ),
    "label_studio polygon": exported(label_studio({"points": PERCENT}, {"labels": ["pit"]})),
    "label_studio brush": exported(label_studio({"rle": BRUSH, "brushlabels": ["pit"]})),
    "label_studio turned": exported(
        label_studio(
            {
                "x": 50,
                "y": 25,
                "width": 40,
                "height": 50,
                "rotation": 90,
                "rectanglelabels": ["pit"],
            }
        )
    ),
    "label_studio local": exported(label_studio(url="/data/local-files/?d=line%201/images/{}.png")),
    "label_studio bucket": exported(label_studio(url="s3://plant/images/{}.png?versionId=3")),
    "supervisely polygon": supervisely(
        geometryType="polygon",
        points={"exterior": [[5, 10], [24, 10], [24, 29], [5, 29]], "interior": []},
    ),
    "supervisely bitmap": supervisely(
        geometryType="bitmap",
        bitmap={"origin": [4, 9], "data": samples.supervisely_bitmap(PIT[9:31, 4:26])},
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_mask(read, form):
    dataset = read(FORMS[form], None)
    assert (dataset.findings.layout, dataset.findings.kind) == (form.split()[0], "defect")
    assert list(dataset.train.labels) == LABELS
    np.testing.assert_array_equal(dataset.train.get(1)["mask"], PIT)
    assert read({}, "segmentation").class_names == ("background", "pit")


@pytest.mark.parametrize(
    ("files", "area"),
    [
        (from_cvat('<ellipse label="pit" cx="25" cy="20" rx="15" ry="8" rotation="30"/>'), 377),
        (exported(via(name="circle", cx=25, cy=20, r=10)), 314),
        (
            exported(
                label_studio(
                    {"x": 50, "y": 50, "radiusX": 30, "radiusY": 20, "ellipselabels": ["pit"]}
                )
            ),
            377,
        ),
        (
            supervisely(
                geometryType="polygon",
                points={
                    "exterior": [[5, 10], [24, 10], [24, 29], [5, 29]],
                    "interior": [[[10, 15], [19, 15], [19, 24], [10, 24]]],
                },
            ),
            300,
        ),
    ],
)
def test_ellipses_and_holes_have_their_areas(read, files, area):
    assert int(read(files).train.get(1)["mask"].sum()) == pytest.approx(area, rel=0.03)


def tagged(good, bad):
    yield from_cvat(f'<tag label="{bad}"/>', f'<tag label="{good}"/>')
    yield exported(label_studio({"choices": [bad]}, blank=[{"choices": [good]}]))
    answers = {
        n: {"file_attributes": {"class": bad if one["regions"] else good}}
        for n, one in via().items()
    }
    yield exported({n: one | answers[n] | {"regions": []} for n, one in via().items()})


@pytest.mark.parametrize("files", list(tagged("OK", "NG")))
def test_tags_may_be_verdicts(read, files):
    dataset = read(files, None)
    assert (dataset.findings.kind, list(dataset.train.labels)) == ("defect", LABELS)


@pytest.mark.parametrize("files", list(tagged("dent", "scratch")))
def test_other_tags_are_classes_and_never_good(read, files):
    dataset = read(files, None)
    assert (dataset.class_names, list(dataset.train.labels)) == (("dent", "scratch"), LABELS)
    with pytest.raises(UserError, match=r"classification data.*--model resnet18"):
        read(files)


@pytest.mark.parametrize(
    "annotations",
    [
        [],
        [{"was_cancelled": True, "result": []}],
        [{"result": []}, *label_studio()[1]["annotations"]],
    ],
)
def test_a_task_that_is_skipped_or_disputed_is_never_good(read, annotations):
    tasks = label_studio()
    tasks[0]["annotations"] = annotations
    with pytest.raises(UserError, match=r"images/part00\.png, task part00"):
        read(exported(tasks))
    assert list(read({}, skip_bad=True).train.labels) == LABELS[1:]


def test_cvats_subsets_are_splits(read):
    text = cvat().replace('<image name="part1', '<image subset="Test" name="part1')
    assert read(exported(text, "a.xml")).test.names == ["images/part10.png", "images/part11.png"]


def test_boxes_that_may_be_corners_are_refused(read):
    rows = samples.jsonl(lambda _: {"objects": {"bbox": [[5, 10, 25, 30]], "category": [0]}})
    with pytest.raises(UserError, match="look like two corners"):
        read(photos("{name}.png") | {"metadata.jsonl": rows})


def one_hot(header, *rows):
    files = {f"train/{n}.png": samples.photo(n) for n in range(len(rows))}
    listed = [f"filename, {header}", *(f"{n}.png, {row}" for n, row in enumerate(rows))]
    return files | {"train/_classes.csv": "\n".join(listed), "test/x.png": samples.photo(99)}


def test_a_one_hot_list_gives_classes_or_kinds(read):
    files = one_hot("good, defect, stain", "1, 0, 0", "0, 1, 0", "0, 0, 1")
    assert list(labelled(read(files, None))["train"].values()) == ["good", "defect", "stain"]
    assert list(read(files).train.labels) == [0, 1, 1]


@pytest.mark.parametrize("row", ["1, 0, 0", "0, 0, 0", "0, 1, 1"])
@pytest.mark.parametrize("kind", ["classification", "defect"])
def test_a_one_hot_row_needs_one_class(read, row, kind):
    files = one_hot("Unlabeled, ok, pit", "0, 1, 0", "0, 0, 1", row)
    with pytest.raises(UserError, match=r"line 4: 2\.png has"):
        read(files, kind)
    dataset = read(files, kind, skip_bad=True)
    assert (list(dataset.train.labels), len(dataset.class_names)) == ([0, 1], 2)


@given(st.sampled_from(sorted(FORMS)), st.data())
def test_a_changed_export_is_read_or_refused_in_words(tmp_path_factory, form, data):
    name, text = max((n, c) for n, c in FORMS[form].items() if isinstance(c, str) and "pit" in c)
    start = data.draw(st.integers(0, len(text)))
    put = st.sampled_from(["", "null", "-1", "1e999", "[]", "{}", '"', "NaN", "9" * 400, "<"])
    text = text[:start] + data.draw(put) + text[start + data.draw(st.integers(0, 6)) :]
    folder = write_folder(tmp_path_factory.mktemp("d"), FORMS[form] | {name: text})
    try:
        source = open_dataset(folder, "defect").train
    except UserError:
        return
    assert [source.get(i)["mask"].any() for i in range(len(source))] == list(source.labels)
