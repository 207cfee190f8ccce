"""The ways of bringing a whole picture to a model's input, inside a graph.

`place` is the way there. Its inverse is a *frame*, which says where on the original picture a
map of the input lies; see `frames.py`. Sizes are [pictures, 2], as heights and widths.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from towers.data.geometry.frame_ops import mirrored
from towers.data.geometry.pixel_ops import resized
from towers.data.geometry.resizing import Size
from towers.data.geometry.roi_ops import RoiOps
from towers.data.geometry.roles import PADDING

Tensors = Mapping[str, tf.Tensor]


# How far a picture's sides may lie beyond those of the training pictures.
_LARGER, _SMALLER = 1.25, 1.4
LEAST_OF_SCALE = 0.9  # A picture that must shrink further to fit is at another scale.


@dataclass(frozen=True)
class Stretch:
    """Stretches each picture over the input. `trained` are the least and the most trained sides."""

    size: Size
    typical: Size
    trained: tuple[Size, Size] | None = None

    def covered(self, sizes: tf.Tensor) -> tf.Tensor:
        """Returns how much of the input each picture covers, from the top left."""
        return sizes * 0 + self.size

    def is_at_scale(self, sizes: tf.Tensor) -> tf.Tensor:
        least, most = np.array(self.trained or ((0, 0), (2**30, 2**30)), np.float32)
        sides = tf.cast(sizes, tf.float32)
        return tf.reduce_all((sides * _SMALLER >= least) & (sides <= most * _LARGER), 1)

    def place(self, pictures: tf.Tensor) -> tf.Tensor:
        """Resizes pictures of one size, and fills the rest of the input with their mirror image."""
        covered = self.covered(tf.shape(pictures)[None, 1:3])[0]
        images = resized(pictures, covered)

        def filled() -> tf.Tensor:
            rows, columns = (mirrored(tf.range(self.size[n]), covered[n]) for n in (0, 1))
            return tf.gather(tf.gather(images, columns, axis=2), rows, axis=1)

        whole = tf.cond(tf.reduce_all(tf.equal(covered, self.size)), lambda: images, filled)
        return tf.reshape(whole, [-1, *self.size, pictures.shape[3]])

    def frames(self, sizes: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns what each covers, and its frame. A size of 0 is a typical picture, stretched."""
        is_given = tf.reduce_min(sizes, 1, keepdims=True) > 0
        sizes = tf.where(is_given, sizes, self.typical)
        covered = tf.where(is_given, self.covered(sizes), self.size)
        sides = tf.cast(sizes, tf.float32)
        extents = sides * (tf.constant(self.size, tf.float32) / tf.cast(covered, tf.float32))
        return covered, tf.concat([sides, extents], 1)

    def inputs(self, images: tf.Tensor, covered: tf.Tensor, roi: RoiOps | None) -> Tensors:
        below = tf.range(self.size[0])[None, :, None] >= covered[:, :1, None]
        beside = tf.range(self.size[1])[None, None, :] >= covered[:, 1:, None]
        images = roi.blanked(images, covered, covered * 0)[0] if roi else images
        return {"image": images, PADDING: tf.cast(below | beside, tf.uint8)}


@dataclass(frozen=True, kw_only=True)
class Fit(Stretch):
    """Resizes each picture by `scale`, in its own shape, and further only if it would not fit."""

    scale: float

    def covered(self, sizes: tf.Tensor) -> tf.Tensor:
        sides = tf.cast(sizes, tf.float64) * self._factors(sizes)[:, None]
        return tf.maximum(tf.minimum(tf.cast(sides + 0.5, tf.int32), self.size), 1)

    def is_at_scale(self, sizes: tf.Tensor) -> tf.Tensor:
        """A picture that is smaller on both sides may come from a coarser camera."""
        least, most = self.trained or ((0, 0), self.typical)
        fits = self._factors(sizes) >= LEAST_OF_SCALE * self._factors(tf.constant([most]))
        return fits & tf.reduce_any(tf.cast(sizes, tf.float32) * _SMALLER >= least, 1)

    def _factors(self, sizes: tf.Tensor) -> tf.Tensor:
        room = tf.constant(self.size, tf.float64) / tf.cast(sizes, tf.float64)
        return tf.minimum(tf.reduce_min(room, 1), self.scale)
