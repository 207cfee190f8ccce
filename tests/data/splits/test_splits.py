from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from towers.data.source import NO_LABEL, Dataset, Source, Subset
from towers.data.splits.drawing import make_folds, split_dataset
from towers.errors import UserError
from towers.tasks.defect.detection import DefectDetection


class Listed(Source):
    def __init__(self, labels, groups=None, keys=None, prefix="n"):
        super().__init__(labels, [f"{prefix}{i}" for i in range(len(labels))], groups)
        self.keys = keys or {}

    def get(self, index):
        return {"name": np.array(self.names[index])}

    def content_key(self, index):
        return self.keys.get(index, "")


def data(train, **splits):
    return Dataset(train=train, class_names=("good", "defect"), **splits)


def parts(keys=None):
    """Thirty parts of four pictures; every third part has one defect."""
    return Listed([int(i % 12 == 0) for i in range(120)], [f"p{i // 4}" for i in range(120)], keys)


def names(dataset):
    return {split: sorted(source.names) for split, source in dataset.splits.items()}


def test_the_split_is_stratified_and_seeded():
    result = split_dataset(data(parts()), seed=0, val_fraction=0.25)
    counts = {split: (len(one), one.labels.sum()) for split, one in result.splits.items()}
    assert counts == {"train": (72, 6), "val": (24, 2), "test": (24, 2)}
    assert names(result) != names(split_dataset(data(parts()), seed=1, val_fraction=0.25))


def test_the_order_of_the_samples_plays_no_part():
    source = parts({5: "same", 70: "same"})
    shuffled = data(Subset(source, np.random.default_rng(0).permutation(120)))
    assert make_folds(shuffled, 3, 0) == make_folds(data(source), 3, 0)
    first, second = (split_dataset(d, seed=3, val_fraction=0.2) for d in (data(source), shuffled))
    assert names(first) == names(second)


@given(st.lists(st.tuples(st.integers(0, 8), st.integers(0, 30)), min_size=1), st.integers(0, 99))
def test_each_sample_lands_once_and_groups_and_copies_stay_together(samples, seed):
    keys = {i: f"{image}:{i}" for i, (_, image) in enumerate(samples)}
    source = Listed([NO_LABEL] * len(samples), [f"g{group}" for group, _ in samples], keys)
    result = split_dataset(Dataset(train=source), seed=seed, val_fraction=0.3)
    side = {name: split for split, members in names(result).items() for name in members}
    assert sum(map(len, result.splits.values())) == len(side) == len(samples)
    for trait in (0, 1):
        sides = {(sample[trait], side[f"n{i}"]) for i, sample in enumerate(samples)}
        assert len(sides) == len({sample[trait] for sample in samples})


@pytest.mark.parametrize(("each", "splits"), [(1, 1), (2, 2), (3, 3)])
def test_tiny_data_keeps_every_class_in_training(each, splits):
    result = split_dataset(data(Listed([0, 1] * each)), seed=0, val_fraction=0.1)
    assert [sorted(one.labels) for one in result.splits.values()] == [[0, 1]] * splits
    assert any("too few" in note for note in result.notes) == (splits < 3)


def test_given_splits_are_kept():
    other = Listed([0, 1], prefix="o")
    with_val = split_dataset(data(parts(), val=other), seed=0, val_fraction=0.2)
    assert (len(with_val.train), with_val.val, with_val.test) == (120, other, None)
    with_test = split_dataset(data(parts(), test=other), seed=0, val_fraction=0)
    assert (len(with_test.train), with_test.val, with_test.test) == (120, None, other)


def test_a_fold_is_tested_and_copies_across_it_are_reported(tmp_path):
    (tmp_path / "f.csv").write_text("".join(f"p{i},{i // 10}\n" for i in range(30)))
    dataset = data(parts({0: "same:a", 119: "same:b"}))
    result = split_dataset(dataset, seed=0, val_fraction=0, folds_file=tmp_path / "f.csv", fold=2)
    assert set(result.test.groups) == {f"p{i}" for i in range(20, 30)}
    assert len(result.train) == 80
    assert "n0 = n119" in result.notes[-1]


def test_folds_pool_the_given_splits():
    dataset = data(Listed([0, 1] * 4, prefix=""), test=Listed([0, 1] * 2, prefix=""))
    folds = make_folds(dataset, 3, seed=0)
    tests = [
        split_dataset(dataset, seed=0, val_fraction=0, folds_file=folds, fold=k).test
        for k in range(3)
    ]
    assert [sorted(test.labels) for test in tests] == [[0, 0, 1, 1]] * 3
    assert len({name for test in tests for name in test.names}) == 12
    assert all(
        name.endswith(f"/{tests[0].get(i)['name']}") for i, name in enumerate(tests[0].names)
    )


def test_folds_are_level_and_keep_copies_together():
    folds = make_folds(data(parts({4: "same", 8: "same"})), 5, seed=0)
    assert set(Counter(folds.values()).values()) == {6}
    assert set(Counter(folds[f"p{i}"] for i in range(0, 30, 3)).values()) == {2}
    assert folds["p1"] == folds["p2"]


@pytest.mark.parametrize(
    ("label", "words"), [(0, "learns from defects"), (1, "Add samples of 'good'")]
)
def test_one_class_is_refused(label, words):
    with pytest.raises(UserError, match=words):
        DefectDetection().check_training_split(data(Listed([label] * 9)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"val_fraction": 1}, "below 1"),
        ({"fold": 0}, "go together"),
        ({"fold": 2, "folds_file": {"p0": 0, "p1": 1}}, "Choose from 0, 1"),
        ({"fold": 0, "folds_file": {"x": 0}}, "groups are p0"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(UserError, match=message):
        split_dataset(data(parts()), **{"seed": 0, "val_fraction": 0.1, **options})
