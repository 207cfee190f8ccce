import numpy as np
import pytest
import tensorflow as tf

from towers.data.geometry.fitting import Fit, Stretch
from towers.data.geometry.frames import Frame
from towers.data.geometry.resizing import (
    covered_size,
    mirror_to,
    resize_classes,
    resize_defects,
    resize_image,
    with_channels,
)


@pytest.mark.parametrize("size", [(20, 13), (90, 64), (20, 64)])
@pytest.mark.parametrize("channels", [1, 3])
def test_tensorflow_can_reproduce_the_resize(size, channels):
    image = np.random.default_rng(0).integers(0, 256, (47, 31, channels), np.uint8)
    shrunk = tf.image.resize(image, np.minimum(size, image.shape[:2]), "area")
    assert np.abs(resize_image(image, size) - tf.image.resize(shrunk, size).numpy()).max() < 0.51


def test_a_hairline_defect_survives_shrinking():
    mask = np.zeros((1000, 500), np.uint8)
    mask[333, 100:400] = 1
    assert resize_defects(mask, (50, 25)).sum() == 15


def test_class_indices_are_picked_from_the_centres():
    assert resize_classes(np.array([[0, 9, 0, 0, 200, 0]]), (1, 2)).tolist() == [[9, 200]]


def test_grey_and_colour_convert_both_ways():
    grey = np.arange(6, dtype=np.uint8).reshape(2, 3, 1)
    assert (with_channels(with_channels(grey, 3), 1) == grey).all()


@pytest.mark.parametrize(
    "original, scale, covered",
    [
        ((60, 30), 0.5, (30, 15)),
        ((30, 60), 0.5, (15, 30)),
        ((200, 100), 0.5, (40, 20)),  # Too large for the input, so it shrinks further.
        ((1, 400), 0.5, (1, 48)),
        ((60, 30), None, (40, 48)),
    ],
)
def test_a_picture_keeps_its_shape_within_the_input(original, scale, covered):
    assert covered_size(original, (40, 48), scale) == covered


def test_a_map_of_the_input_lands_on_the_original_without_its_mirror_images():
    original, fit = np.zeros((60, 32), np.float32), Fit((40, 48), (60, 32), scale=0.5)
    original[8:24, 16:28] = 1
    seen = fit.place(tf.constant(original[None, ..., None]))[0, ..., 0].numpy()
    assert (seen == mirror_to(resize_image(original, (30, 16)), (40, 48))).all()
    assert seen.sum() == 3 * original.sum() / 4
    frame = Frame.of({"frame": fit.frames(tf.constant([[60, 32]]))[1][0].numpy()})
    back = frame.smooth(resize_image(seen, (20, 24)))
    assert back.shape == (60, 32) and ((back >= 0.5) != original).sum() <= 4


@pytest.mark.parametrize(
    ("size", "stretched", "fitted"),
    [
        ((100, 200), True, True),
        ((110, 220), True, True),
        ((120, 200), True, False),
        ((600, 1200), False, False),  # A wider view, or a finer camera.
        ((100, 60), False, True),  # A shorter part.
        ((50, 100), False, False),  # A coarser camera.
    ],
)
def test_a_picture_is_at_the_scale_that_was_trained_or_not(size, stretched, fitted):
    run = (50, 100), (100, 200), ((96, 190), (100, 200))
    found = (
        each.is_at_scale(tf.constant([size])) for each in (Stretch(*run), Fit(*run, scale=0.5))
    )
    assert [bool(each[0]) for each in found] == [stretched, fitted]
