"""Measures a frame's exposure, contrast, sharpness and view, inside a graph.

It reads a fixed lattice of sites, so its cost does not grow with the picture. A defect is local
and a camera's fault is not. So a measure that a defect could move leaves out the lattice's extreme
cells, or is limited only on the side that a defect moves it away from.
"""

from __future__ import annotations

from collections.abc import Mapping

import cv2
import numpy as np
import tensorflow as tf

from towers.data.geometry.frame_ops import gather_cells
from towers.data.geometry.roi import Roi

_CELLS, _SITES = 8, 12  # Along a side: the lattice's cells, and a cell's sites.
_SIDE = _CELLS * _SITES
_PLACES = 2**13  # A site's place is a whole number of these parts of a side, on any machine.
_FINE, _COARSE = 1, 4  # The pixels between a site and the neighbours that it is compared with.
_STEPS = np.array([0, -_FINE, _FINE, -_COARSE, _COARSE], np.int32)
_DARK = 0.02  # Added to a brightness, so that ratios of nearly black frames stay tame.
_FLAT = 2e-4  # The same for an amount of detail. It is a twentieth of an 8-bit level.
_CLIPPED = 0.98
VIEW_SIZE = 2 * _CELLS**2
OF_TEXTURE = ("grain", "sharpness", "evenness")  # The measures of a typical cell's detail.


def lattice(roi: Roi | None) -> np.ndarray:
    """[2, side, side]: the sites' places down and across, spread evenly over what is inspected."""
    # Jittered, or it would beat against a weave. NumPy never changes this generator's draws.
    shares = (np.indices((_SIDE, _SIDE)) + np.random.RandomState(0).rand(2, _SIDE, _SIDE)) / _SIDE
    if roi is not None:
        inside = (~roi.outside).astype(np.uint8)
        # A site's neighbours must be inspected too.
        deep = cv2.erode(inside, np.ones((2 * _COARSE + 3,) * 2, np.uint8))
        inside = np.asarray(deep if deep.any() else inside, np.uint8)
        counts = inside.sum(axis=1, dtype=np.int64)
        rows = np.flatnonzero(counts)[(shares[0] * np.count_nonzero(counts)).astype(int)]
        numbers = (np.cumsum(counts) - counts)[rows] + (shares[1] * counts[rows]).astype(int)
        pixels = np.divmod(np.flatnonzero(inside)[numbers], inside.shape[1])
        shares = (np.array(pixels) + 0.5) / np.reshape(inside.shape, (2, 1, 1))
    return np.asarray(shares * _PLACES, np.int32)


def measure(
    images: tf.Tensor, sizes: tf.Tensor, sites: np.ndarray, span: tuple[float, float]
) -> tuple[dict[str, tf.Tensor], tf.Tensor]:
    """Each picture's measures by name, and its view: a coarse map of its light and its detail.

    `sizes` say how much of each image its picture covers. `span` holds black and white.
    """
    pixels = (tf.cast(_around(images, sizes, sites), tf.float32) - span[0]) / (span[1] - span[0])
    grey = tf.reduce_mean(pixels, -1)
    centre = grey[:, 0, 0]
    # Second differences, which even shading leaves at 0: [pictures, axis, step, side, side].
    bends = tf.abs(grey[:, :, 1::2] + grey[:, :, 2::2] - 2 * grey[:, :, :1])

    light, detail = _by_cell(centre), _by_cell(bends)
    brightness = tf.maximum(_typical(light), 0) + _DARK
    dim = -tf.reduce_mean(tf.math.top_k(-light, _CELLS**2 // 8).values[:, 4:], 1)
    mean = tf.reduce_mean(centre, [1, 2], keepdims=True)
    spread = tf.sqrt(tf.reduce_mean(tf.square(centre - mean), [1, 2]))
    energy = tf.math.log(tf.sqrt(tf.reduce_mean(tf.square(bends), [3, 4])) + _FLAT)
    energy -= tf.math.log(brightness)[:, None, None]
    # Of the cells with the most detail. Elsewhere it is mere noise, which compression removes.
    ratios = tf.math.log(_busy(detail[:, :, 0]) / _busy(detail[:, :, 1]))
    all_detail = tf.reduce_mean(detail, [1, 2]) + _FLAT
    middle = _middle_half(all_detail)
    columns, column_bends = (tf.transpose(x, [0, 2, 1]) for x in (centre, bends[:, 1, 0]))
    measures = {
        "spread": spread,
        "brightest": tf.reduce_max(light, 1),
        "darkest": tf.reduce_min(light, 1),
        "brightness": tf.math.log(brightness),
        "shadow": tf.math.log((tf.maximum(dim, 0) + _DARK) / brightness),
        "clipped": tf.reduce_mean(tf.cast(centre > _CLIPPED, tf.float32), [1, 2]),
        **_of_lines("rows", centre, bends[:, 0, 0], brightness),
        **_of_lines("columns", columns, column_bends, brightness),
        "contrast": tf.math.log((spread + _FLAT) / brightness),
        "grain": tf.math.log(tf.reduce_mean(middle, 1) / brightness),
        # Low where a quarter of the view is empty, and more than a third is not.
        "evenness": tf.math.log(middle[:, -1] / middle[:, _CELLS**2 // 8]),
        "fine_down": energy[:, 0, 0],
        "fine_across": energy[:, 1, 0],
        "coarse_down": energy[:, 0, 1],
        "coarse_across": energy[:, 1, 1],
        "sharpness_down": ratios[:, 0],
        "sharpness_across": ratios[:, 1],
    }
    if images.shape[3] > 1:
        channels = tf.maximum(_by_cell(tf.transpose(pixels[:, 0, 0], [0, 3, 1, 2])), 0) + _DARK
        tints = _typical(tf.math.log(channels / tf.reduce_mean(channels, 1, keepdims=True)))
        measures |= {
            f"tint_{number}": tint for number, tint in enumerate(tf.unstack(tints, axis=1))
        }
    # The coarse step, since compression takes away the finest noise.
    coarse_detail = tf.reduce_mean(detail[:, :, 1], 1) + 20 * _FLAT
    view = tf.concat([tf.maximum(light, 0) + _DARK, coarse_detail], 1)
    return measures, tf.math.log(view / brightness[:, None])


def is_mostly_flat(measures: Mapping[str, np.ndarray]) -> bool:
    """Whether a typical cell of a typical picture has no detail at all, not even noise."""
    return bool(np.exp(np.median(measures["grain"] + measures["brightness"])) < 1.5 * _FLAT)


def _around(images: tf.Tensor, sizes: tf.Tensor, sites: np.ndarray) -> tf.Tensor:
    """[pictures, axis, step, side, side, channels]: each site, and its neighbours on each axis."""
    places = []
    for axis in (0, 1):
        side = sizes[:, axis, None, None, None, None]
        steps = np.stack([_STEPS * (axis == along) for along in (0, 1)])[..., None, None]
        places.append(tf.maximum(tf.minimum(sites[axis] * side // _PLACES + steps, side - 1), 0))
    pictures = tf.range(tf.shape(images)[0])[:, None, None, None, None]
    return gather_cells(images, pictures, *places)


def _by_cell(values: tf.Tensor) -> tf.Tensor:
    """The mean in each cell, in place of the last two axes."""
    sums = tf.reduce_sum(tf.reshape(values, [-1, _SITES, _SIDE]), 1)
    means = tf.reduce_sum(tf.reshape(sums, [-1, _SITES]), 1) / _SITES**2
    return tf.reshape(means, [-1, *values.shape[1:-2], _CELLS**2])


def _middle_half(cells: tf.Tensor) -> tf.Tensor:
    """Without the highest and the lowest quarter, in falling order."""
    return tf.math.top_k(cells, _CELLS**2 * 3 // 4).values[..., _CELLS**2 // 4 :]


def _busy(cells: tf.Tensor) -> tf.Tensor:
    """The mean of the highest quarter, without the few that a defect may fill."""
    return tf.reduce_mean(tf.math.top_k(cells, _CELLS**2 // 4).values[..., 2:], -1) + _FLAT


def _typical(cells: tf.Tensor) -> tf.Tensor:
    return tf.reduce_mean(_middle_half(cells), -1)


def _of_lines(
    name: str, lines: tf.Tensor, bends: tf.Tensor, brightness: tf.Tensor
) -> dict[str, tf.Tensor]:
    """A line is lost if it holds one value, or only repeats its neighbours.

    A backlight leaves such lines too, so they are also counted without the brightest.
    """
    highest, means = tf.reduce_max(lines, 2), tf.reduce_mean(lines, 2, keepdims=True)
    is_lost = tf.minimum(highest - tf.reduce_min(lines, 2), tf.reduce_max(bends, 2)) < 1e-6
    is_dim = highest < 0.9 * tf.reduce_max(highest, 1, keepdims=True)
    spreads = tf.reduce_mean(tf.abs(lines - means), 2)
    lower_quartile = tf.math.top_k(spreads, _SIDE * 3 // 4).values[:, -1]
    return {
        f"lost_{name}": tf.reduce_mean(tf.cast(is_lost, tf.float32), 1),
        f"lost_dim_{name}": tf.reduce_mean(tf.cast(is_lost & is_dim, tf.float32), 1),
        f"empty_{name}": tf.math.log((lower_quartile + _FLAT) / brightness),
    }
