import numpy as np
import pytest

from towers import Dataset, UserError
from towers.data.adapters.arrays import ArraySource
from towers.data.splits.few_masks import with_few_masks

LABELS = np.arange(40) % 2
SOURCE = ArraySource({"image": np.zeros((40, 2, 2)), "mask": np.ones((40, 2, 2))}, LABELS)


def masked_defects(count, seed):
    dataset = with_few_masks(Dataset(train=SOURCE, test=SOURCE), count, seed)
    assert dataset.test is SOURCE
    has_mask = np.array(["mask" in dataset.train.get(index) for index in range(40)])
    assert has_mask[LABELS == 0].all()
    assert [dataset.train.lacks_mask(index) for index in range(40)] == list(~has_mask)
    return set(np.flatnonzero(has_mask & (LABELS == 1)))


def test_the_seed_picks_the_masks_and_a_larger_count_adds_to_them():
    assert [len(masked_defects(count, 0)) for count in (0, 5, 99)] == [0, 5, 20]
    assert masked_defects(5, 0) < masked_defects(8, 0)
    assert masked_defects(5, 0) != masked_defects(5, 1)


def test_data_without_masks_is_refused():
    with pytest.raises(UserError, match="max_masks"):
        with_few_masks(Dataset(train=ArraySource({"image": np.zeros((40, 2, 2))}, LABELS)), 5, 0)
