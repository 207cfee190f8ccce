import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from tests.data.making import (
    blot,
    encode,
    labelled,
    mask_file,
    picture,
    pixels,
    write_folder,
    write_zip,
)
from towers.data.layouts import open_dataset
from towers.data.layouts.records import MANIFEST
from towers.data.tools import prepare as prepare_module
from towers.data.tools.prepare import prepare
from towers.errors import UserError

TURNED = Image.Exif()
TURNED[0x0112] = 6
DATA = {
    "classification": {
        **{f"train/{'ab'[i % 2]}/{i}.jpg": picture(i, "JPEG") for i in range(4)},
        "train/花/turned.jpg": encode(pixels(5), "JPEG", exif=TURNED),
        "val/b/0.bmp": picture(6, "BMP"),
        "labels.txt": "b\n花\na\nunused",
    },
    "defect": {
        **{f"{name}.png": picture(i) for i, name in enumerate("abc")},
        "m.png": mask_file(),
        "all.csv": "image,mask,label,group,split\na.png,m.png,,p,train\nb.png,,ng,p,train\n"
        "c.png,,ok,q,test",
    },
    "segmentation": {
        "images/a.png": picture(0),
        "masks/a.png": encode(blot(2) + 255 * np.eye(12, 10, -6, np.uint8)),
        "class_dictionary.csv": "sky,0,0,9\nsea,0,9,0\nsand,9,0,0",
    },
}


def assert_same(first, second):
    for field in ("class_names", "palette", "notes"):
        assert getattr(first, field) == getattr(second, field)
    assert first.splits.keys() == second.splits.keys()
    for one, other in zip(first.splits.values(), second.splits.values(), strict=True):
        assert (one.names, one.groups, list(one.labels)) == (
            other.names,
            other.groups,
            list(other.labels),
        )
        np.testing.assert_equal(
            *([source.get(i) for i in range(len(one))] for source in (one, other))
        )


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@pytest.fixture
def photos(tmp_path):
    return write_folder(tmp_path / "in", DATA["classification"])


@pytest.mark.parametrize("kind", DATA)
def test_every_kind_round_trips(tmp_path, kind):
    source = write_zip(tmp_path / "in.zip", DATA[kind])
    assert prepare(source, tmp_path / "out", shard_size=2)["kind"] == kind
    zipped = write_zip(tmp_path / "out.zip", contents(tmp_path / "out"))
    for path in (tmp_path / "out", zipped):
        assert_same(open_dataset(source, kind), open_dataset(path, kind))


def test_arrays_round_trip_through_a_url(tmp_path):
    np.savez(tmp_path / "a.npz", x=pixels(0, (12, 5, 5)), y=np.arange(12) % 3)
    prepare(tmp_path / "a.npz", "ram://prepared/out", shard_size=5)
    paths = (tmp_path / "a.npz", "ram://prepared/out")
    assert_same(*(open_dataset(path, "classification") for path in paths))


def test_tensorflow_reads_the_imagenet_convention(photos, tmp_path):
    prepare(photos, tmp_path / "out", shard_size=3)
    shards = ["train-00000-of-00002", "train-00001-of-00002", "validation-00000-of-00001"]
    assert sorted(contents(tmp_path / "out")) == [MANIFEST, *shards]
    [record] = tf.compat.v1.io.tf_record_iterator(str(tmp_path / "out" / shards[2]))
    found = tf.train.Example.FromString(record).features.feature
    values = {key: (f.bytes_list.value or f.int64_list.value)[0] for key, f in found.items()}
    assert values.pop("image/encoded").startswith(b"\x89PNG")
    assert values == {
        "image/class/label": 1,
        "image/class/synset": b"b",
        "image/class/text": b"b",
        "image/filename": b"val/b/0.bmp",
        "image/format": b"PNG",
        "image/colorspace": b"RGB",
        "image/height": 12,
        "image/width": 10,
        "image/channels": 3,
    }


def write_foreign(path, labels, compression="", named=True):
    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for i, label in enumerate(labels):
            example = tf.train.Example()
            feature = example.features.feature
            feature["image/encoded"].bytes_list.value.append(picture(i))
            feature["image/class/label"].int64_list.value.append(label)
            if named:
                feature["image/class/text"].bytes_list.value.append(b"name %d" % label)
                feature["image/filename"].bytes_list.value.append(b"same.png")
            writer.write(example.SerializeToString())


@pytest.mark.parametrize("compression", ["", "GZIP"])
def test_records_of_other_writers(tmp_path, compression):
    write_foreign(tmp_path / "train-00000-of-00001", [2, 1, 2], compression)
    write_foreign(tmp_path / "flowers_validation.tfrecord", [1], compression)
    dataset = open_dataset(tmp_path, "classification")
    assert dataset.class_names == ("name 1", "name 2")
    assert (list(dataset.train.labels), list(dataset.val.labels)) == ([1, 0, 1], [0])
    np.testing.assert_array_equal(dataset.train.get(2)["image"], pixels(2))


@pytest.mark.parametrize(
    ("labels", "names"), [([1, 0], "0:a\n1:b"), ([2, 1], "a\nb"), ([2, 1], "background\na\nb")]
)
def test_a_class_list_names_foreign_labels(tmp_path, labels, names):
    write_foreign(tmp_path / "x.tfrecord", labels, named=False)
    (tmp_path / "labels.txt").write_text(names)
    assert list(labelled(open_dataset(tmp_path, "classification"))["train"].values()) == ["b", "a"]


@pytest.mark.parametrize("keep_manifest", [True, False])
def test_missing_and_damaged_shards_are_found(photos, tmp_path, keep_manifest):
    prepare(photos, tmp_path / "out", shard_size=2)
    files = contents(tmp_path / "out")
    del files["train-00001-of-00003"]
    files["train-00000-of-00003"] = files["train-00000-of-00003"][:-7]
    files["train-00002-of-00003"] = files["train-00002-of-00003"].replace(b"height", b"HEIGHT")
    if not keep_manifest:
        del files[MANIFEST]
    with pytest.raises(UserError, match=r"(?s)missing.*00000-of.*damaged.*00002-of.*damaged"):
        open_dataset(write_folder(tmp_path / "copy", files), "classification")


def test_a_newer_manifest_is_refused(tmp_path):
    write_folder(tmp_path, {MANIFEST: json.dumps({"version": 3})})
    with pytest.raises(UserError, match="Upgrade"):
        open_dataset(tmp_path, "defect")


def test_nothing_is_overwritten_or_written_into_the_data(photos, tmp_path):
    with pytest.raises(UserError, match="never overwritten"):
        prepare(photos, write_folder(tmp_path / "out", {".keep": "mine"}))
    assert contents(tmp_path / "out") == {".keep": b"mine"}
    with pytest.raises(UserError, match="inside the data"):
        prepare(photos, f"{photos}/records")


def test_half_an_output_never_looks_whole(photos, tmp_path, monkeypatch):
    def write_one_shard(write, shards):
        write(shards[0])
        assert not list((tmp_path / "out").glob("train-*"))
        with pytest.raises(UserError, match="has not finished"):
            open_dataset(tmp_path / "out", "classification")
        raise OSError("No space left on device")

    monkeypatch.setattr(prepare_module, "_run_on_threads", write_one_shard)
    with pytest.raises(UserError, match="No space left"):
        prepare(photos, tmp_path / "out")
    assert os.listdir(tmp_path / "out") == []


def test_missing_beam_names_its_extra(photos, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "apache_beam", None)
    with pytest.raises(UserError, match=r"\.\[beam\]"):
        prepare(photos, tmp_path / "out", runner="DirectRunner")


@pytest.mark.slow
@pytest.mark.parametrize("kind", DATA)
def test_beam_writes_the_same_bytes(tmp_path, kind):
    pytest.importorskip("apache_beam")
    source = write_zip(tmp_path / "in.zip", DATA[kind])
    prepare(source, tmp_path / "threads", shard_size=2)
    # Beam's in-process runner; DirectRunner would first try to download another one.
    options = {"runner": "FnApiRunner", "beam_args": ["--direct_num_workers=1"]}
    prepare(source, tmp_path / "beam", shard_size=2, **options)
    assert contents(tmp_path / "beam") == contents(tmp_path / "threads")
