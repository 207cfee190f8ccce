import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from towers import Dataset, Stage
from towers.data.adapters.arrays import ArraySource
from towers.data.feeding.sampler import Sampler, uniforms
from towers.data.splits.few_masks import with_few_masks

LABELS = np.array([0] * 17 + [1] * 3)
SOURCE = ArraySource({"mask": np.ones((20, 2, 2), np.uint8)}, LABELS)


def drawn(steps=10, seed=0, name="s", **settings):
    sampler = Sampler(SOURCE, Stage(name, batch_size=6, **settings), seed)
    draws = [sampler.draw(step, np.arange(6)) for step in range(steps)]
    return [np.concatenate(column) for column in zip(*draws, strict=True)]


def test_each_epoch_has_every_sample_once_in_a_new_order():
    epochs = drawn()[0].reshape(3, 20)
    assert (np.sort(epochs) == np.arange(20)).all()
    assert len({tuple(epoch) for epoch in epochs}) == 3


def test_balanced_batches_hold_the_classes_equally_and_use_all_samples():
    indices = drawn(balance=True)[0]
    assert (LABELS[indices].reshape(10, 6).sum(1) == 3).all()
    assert set(indices) == set(range(20))


def test_scarce_masks_get_half_of_their_classes_turns():
    source = with_few_masks(Dataset(train=SOURCE), 1, seed=0).train
    indices = Sampler(source, Stage("s", batch_size=80, balance=True), 0).draw(0, np.arange(80))[0]
    defects = indices[LABELS[indices] == 1]
    assert len(defects) == 40 and set(indices) == set(range(20))
    assert sum("mask" in source.get(index) for index in defects) == 20


@pytest.mark.parametrize("balance", [False, True])
def test_no_window_is_cut_from_a_defect_without_a_mask(balance):
    source = with_few_masks(Dataset(train=SOURCE), 1, seed=0).train
    stage = Stage("s", batch_size=80, balance=balance, window=(1, 1))
    indices = Sampler(source, stage, 0).draw(0, np.arange(80))[0]
    assert set(indices) == {index for index in range(20) if "mask" in source.get(index)}


def test_windows_keep_the_defects_if_none_has_a_mask():
    source = with_few_masks(Dataset(train=SOURCE), 0, seed=0).train
    stage = Stage("s", batch_size=80, balance=True, window=(1, 1))
    assert set(Sampler(source, stage, 0).draw(0, np.arange(80)).indices) == set(range(20))


@given(st.integers(0, 9), st.lists(st.integers(0, 5), min_size=1), st.booleans())
def test_a_position_gives_the_same_whatever_else_is_asked(step, positions, balance):
    part = Sampler(SOURCE, Stage("s", batch_size=6, balance=balance), 0).draw(
        step, np.array(positions)
    )
    for found, whole in zip(part, drawn(balance=balance), strict=True):
        assert (found == whole[6 * step + np.array(positions)]).all()


def test_seed_and_stage_change_order_and_keys():
    for other in (drawn(seed=1), drawn(name="t")):
        assert (other[0] != drawn()[0]).any() and not set(other[1]) & set(drawn()[1])


def test_views_limit_the_augmentations_but_not_the_models_randomness():
    indices, keys, views = drawn(100, views=2)
    assert len(set(views)) == len(set(zip(indices, views, strict=True))) == 40
    assert len(set(keys)) == 600


def test_uniforms_are_uniform_and_independent():
    values = uniforms(np.arange(5000), 2)
    assert np.histogram(values, 5, (0, 1))[0].min() > 1850
    assert abs(np.corrcoef(values.T)[0, 1]) < 0.05
