import os

import numpy as np
import pytest

from tests.data.making import guess_kind
from towers.data.io.options import Reading
from towers.data.layouts import open_dataset
from towers.data.splits.drawing import split_dataset
from towers.data.tools.prepare import prepare

pytestmark = pytest.mark.real_data

FASHION_MNIST = "/usr/share/datasets/fashion-mnist"  # From Debian's dataset-fashion-mnist.


def sizes(dataset):
    return {split: len(source) for split, source in dataset.splits.items()}


def test_kolektor_has_the_official_folds(real_data):
    dataset = open_dataset(real_data / "KolektorSDD.zip", "defect")
    folds_file = real_data / "KolektorSDD-folds.csv"
    tests = [
        split_dataset(dataset, seed=0, val_fraction=0.1, folds_file=folds_file, fold=fold).test
        for fold in range(3)
    ]
    assert [(len(test), test.labels.sum()) for test in tests] == [(135, 18), (136, 18), (128, 16)]


def test_magnetic_tile_has_kinds_and_both_classes_in_each_split(real_data):
    dataset = open_dataset(real_data / "magnetic_tile.zip", "defect")
    assert (len(dataset.train), dataset.train.labels.sum(), len(dataset.kind_names)) == (
        1344,
        388,
        5,
    )
    splits = split_dataset(dataset, seed=0, val_fraction=0.1).splits.values()
    assert [source.labels.mean() for source in splits] == pytest.approx([388 / 1344] * 3, abs=0.02)


def test_bottle_keeps_its_split_for_a_model_of_good_parts(real_data):
    dataset = open_dataset(real_data / "bottle.zip", "defect", reading=Reading(good_only=True))
    assert (sizes(dataset), dataset.test.labels.sum()) == ({"train": 209, "test": 83}, 63)


def test_people(real_data):
    assert guess_kind(real_data / "people.zip") == "segmentation"
    dataset = open_dataset(real_data / "people.zip", "segmentation")
    assert sizes(dataset) == {"train": 136, "val": 34}
    assert dataset.class_names == ("background", "person")
    masks = np.concatenate([dataset.val.get(i)["mask"].ravel() for i in range(34)])
    assert np.mean(masks == 0) == pytest.approx(0.83, abs=0.02)


def test_flowers_survive_prepare(real_data, tmp_path):
    assert "train-00000-of-00013" in prepare(real_data / "flowers.zip", tmp_path)["shards"]
    listed, records = (
        open_dataset(p, "classification") for p in (real_data / "flowers.zip", tmp_path)
    )
    assert sizes(listed) == sizes(records) == {"train": 3306, "val": 364}
    assert records.class_names == ("daisy", "dandelion", "roses", "sunflowers", "tulips")
    assert list(records.train.labels) == list(listed.train.labels)
    assert records.val.content_key(99) == listed.val.content_key(99)


@pytest.mark.skipif(not os.path.isdir(FASHION_MNIST), reason="Fashion-MNIST is not installed")
def test_fashion_mnist():
    dataset = open_dataset(FASHION_MNIST, "classification")
    assert sizes(dataset) == {"train": 60_000, "test": 10_000}
    assert list(np.bincount(dataset.test.labels)) == [1000] * 10
    assert dataset.train.get(0)["image"].shape == (28, 28, 1)
