import pytest

from towers import Stage, UserError


def rates(length=100, **settings):
    stage = Stage("s", learning_rate=1.0, warmup=0.1, **settings)
    return [stage.rate_at(step, length) for step in range(length + 20)]


def test_warm_up_rises_linearly_to_the_peak():
    assert rates(schedule="constant") == pytest.approx([i / 10 for i in range(1, 11)] + [1] * 110)


def test_cosine_falls_to_a_hundredth_and_stays_there():
    found = rates(101)
    assert [found[10], found[55], found[100], found[120]] == pytest.approx([1, 0.505, 0.01, 0.01])


def test_step_drops_tenfold_at_a_half_and_at_three_quarters():
    found = rates(schedule="step")
    assert [found[i] for i in (49, 50, 74, 75)] == pytest.approx([1, 0.1, 0.1, 0.01])


def test_the_rate_can_scale_with_the_batch():
    assert max(rates(batch_size=64, reference_batch=256)) == 0.25


@pytest.mark.parametrize(("shape", "window"), [((8, 6, 3), None), ((8, 7, 1), (8, 6))])
def test_a_window_that_covers_the_image_is_dropped(shape, window):
    assert Stage("s", window="8x6").for_images(shape).window == window


def test_whole_scopes_match():
    stage = Stage("s", scopes="segment")
    assert stage.trains("segment/conv1/weights") and stage.trains("segment")
    assert not stage.trains("segment_aux/weights")


@pytest.mark.parametrize(
    "settings, words",
    [
        ({"optimizer": "adma"}, "Did you mean 'adam'"),
        ({"batch_size": 0}, "at least 1, not 0"),
        ({"batch_size": 2.5}, "whole number"),
        ({"learning_rate": "nan"}, "a number"),
        ({"window": "3x"}, "HEIGHTxWIDTH"),
    ],
)
def test_bad_values_are_quoted(settings, words):
    with pytest.raises(UserError, match=words):
        Stage("s", **settings)
