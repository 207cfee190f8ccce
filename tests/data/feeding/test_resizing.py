import numpy as np
import pytest
import tensorflow as tf

from towers.data.feeding.resizing import resize_classes, resize_defects, resize_image, with_channels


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
