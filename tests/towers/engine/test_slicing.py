import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from towers import UserError
from towers.engine.slicing import PADDING, Slicing


@given(st.integers(1, 70), st.integers(1, 8), st.integers(1, 5), st.integers(1, 3))
def test_every_sample_lands_once_and_no_tower_is_empty(size, towers, passes, hosts):
    passes = min(passes, size)
    slicings = [Slicing(size, towers, passes, hosts, host) for host in range(hosts)]
    rows = np.concatenate([s.positions().reshape(passes, -1) for s in slicings], axis=1)
    assert rows[rows != PADDING].tolist() == list(range(size))
    sizes = [n for s in slicings for n in s.tower_sizes]
    assert min(sizes) >= 1 and max(sizes) - min(sizes) <= 1
    assert slicings[0].padded == (rows == PADDING).any()


@given(st.integers(4, 40), st.integers(1, 8), st.integers(1, 4))
def test_a_pass_holds_the_same_samples_for_any_tower_count(size, towers, passes):
    def by_pass(slicing):
        return [row[row != PADDING].tolist() for row in slicing.positions().reshape(passes, -1)]

    assert by_pass(Slicing(size, towers, passes)) == by_pass(Slicing(size, 1, passes))


def test_seven_samples_on_three_towers_need_no_padding():
    assert Slicing(7, 3).tower_sizes == [3, 2, 2]
    assert not Slicing(7, 3).padded


def test_padding_repeats_a_real_sample_and_is_marked():
    rows = Slicing(2, 4).arrange({"x": np.array([5, 6])})
    assert rows["x"].tolist() == [5, 6, 5, 5]
    assert rows["real"].tolist() == [1, 1, 0, 0]


def test_more_passes_than_samples_are_refused():
    with pytest.raises(UserError, match="at most 2"):
        Slicing(2, passes=3)
