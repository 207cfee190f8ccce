import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from towers import average_gradients


def sparse(values, indices):
    return tf.IndexedSlices(tf.constant(values), tf.constant(indices), tf.constant([3, 1]))


@given(st.lists(st.integers(1, 6), min_size=1, max_size=8), st.integers(0, 999))
def test_weighted_tower_means_equal_the_mean_over_all_samples(sizes, seed):
    samples = np.random.default_rng(seed).normal(size=(sum(sizes), 3))
    slices = np.split(samples, np.cumsum(sizes)[:-1])
    [(mean, name)] = average_gradients([[(tf.constant(s.mean(0)), "v")] for s in slices], sizes)
    np.testing.assert_allclose(mean, samples.mean(0), atol=1e-12)
    assert name == "v"


def test_the_classic_form_counts_towers_equally():
    towers = [zip([tf.constant(value)], ["v"], strict=True) for value in (1.0, 2.0, 6.0)]
    assert average_gradients(towers)[0][0].numpy() == pytest.approx(3.0)


def test_none_counts_as_zero_and_stays_none_if_it_is_everywhere():
    averaged = average_gradients(
        [[(None, "a"), (None, "b")], [(tf.constant(4.0), "a"), (None, "b")]]
    )
    assert averaged[0][0] == 2.0
    assert averaged[1] == (None, "b")


def test_sparse_gradients_with_repeated_indices_equal_the_dense_result():
    first, second = sparse([[1.0], [2.0]], [0, 0]), sparse([[4.0], [8.0]], [2, 0])
    [(both, _)] = average_gradients([[(first, "v")], [(second, "v")]], [3, 1])
    [(mixed, _)] = average_gradients(
        [[(first, "v")], [(tf.convert_to_tensor(second), "v")]], [3, 1]
    )
    assert isinstance(both, tf.IndexedSlices)
    for result in (both, mixed):
        np.testing.assert_allclose(tf.convert_to_tensor(result), [[4.25], [0], [1]])


def test_an_empty_tower_is_left_out_even_if_its_gradient_is_nan():
    towers = [[(tf.constant(value), "v")] for value in (2.0, np.nan)]
    assert average_gradients(towers, tf.constant([5, 0]))[0][0] == 2.0


@pytest.mark.parametrize(
    "towers, weights", [([], None), ([[(1.0, "v")], []], None), ([[(1.0, "v")]], [1, 2])]
)
def test_lists_that_do_not_match_are_refused(towers, weights):
    with pytest.raises(ValueError):
        average_gradients(towers, weights)
