import numpy as np
import pytest
import tensorflow as tf

from towers.data.geometry.resizing import (
    covered_size,
    mirror_to,
    on_original,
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
    original = np.zeros((60, 32), np.float32)
    original[8:24, 16:28] = 1
    seen = mirror_to(resize_image(original, covered_size((60, 32), (40, 48), 0.5)), (40, 48))
    assert seen.sum() == 3 * original.sum() / 4
    back = on_original(resize_image(seen, (20, 24)), (60, 32), (40, 48), 0.5)
    assert back.shape == (60, 32) and ((back >= 0.5) != original).sum() <= 4
