import numpy as np
import pytest
import tensorflow as tf

from towers.models import cells
from towers.models.segdecnet import outline
from towers.models.segdecnet.losses import hardest_cells


def grid(*rows):
    return tf.constant(np.array(rows, np.float32)[None, ..., None])


def test_the_hardest_cells_leave_out_a_defects_neighbours_and_ignored_cells():
    losses = grid([3, 3, 100, 7, 5, 1, 50, 0])
    target, known = grid([1, 1, 0, 0, 0, 0, 0, 0]), grid([1, 1, 1, 1, 1, 1, 0, 1])
    assert float(hardest_cells(losses, target, known, 2)[0]) == pytest.approx((7 + 5) / 2 + 3)
    assert hardest_cells(losses, 0 * target, known, 2)[0] == (100 + 7) / 2


def test_a_defect_that_fills_the_image_has_a_finite_loss():
    ones = grid([1, 1])
    assert hardest_cells(grid([2, 4]), ones, ones, 10)[0] == 2.5


def test_a_small_defect_counts_and_scores_although_its_cells_are_few():
    target, small = np.zeros((2, 1, 40, 40, 1), np.float32)
    target[0, 2:22, 2:22] = target[0, 32:34, 32:34] = small[0, 32:34, 32:34] = 1
    loss = hardest_cells(tf.constant(small), tf.constant(target), 1 + 0 * target, 10)[0]
    assert 2 * loss > 10 * small.sum() / target.sum()
    assert 2 < cells.peak_of(tf.constant(16 * small - 8), 64)[0] < 8


def test_enlarging_repeats_cells_onto_a_grid_of_any_size():
    values = np.arange(12, dtype=np.float32).reshape(1, 2, 3, 2)
    found = cells.enlarge(tf.constant(values), 4, tf.zeros([1, 7, 9, 1]))
    np.testing.assert_array_equal(found, values.repeat(4, 1).repeat(4, 2)[:, :7, :9])


def test_the_outline_trains_on_the_hints_that_it_is_used_with():
    coarse = tf.constant(np.random.default_rng(0).random((2, 5, 3, 2), np.float32))
    window = [tf.constant([[0, 1, 2], [16, 17, 18]]), tf.constant([[10, 11], [3, 4]])]
    expected = outline._cut(tf.image.resize(coarse, (19, 12)), window)
    assert outline._at(coarse, window, (19, 12)).numpy() == pytest.approx(expected, abs=1e-6)
