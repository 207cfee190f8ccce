"""The region of interest inside a graph: nothing outside it reaches the model, or is reported."""

from __future__ import annotations

import tensorflow as tf

from towers.data.geometry.frame_ops import cell_edges, gather_cells, mirrored
from towers.data.geometry.roi import MOST_STRETCH, Roi


class RoiOps:
    def __init__(self, roi: Roi) -> None:
        self._shape = roi.outside.shape
        self._outside, self._counts = tf.constant(roi.outside[None]), tf.constant(roi.counts[None])

    def fits(self, sizes: tf.Tensor) -> tf.Tensor:
        """Returns whether each picture has the mask's shape."""
        down, across = tf.unstack(tf.cast(sizes, tf.float32) / self._shape, axis=1)
        return tf.maximum(down / across, across / down) <= MOST_STRETCH

    def blanked(
        self, images: tf.Tensor, pictures: tf.Tensor, corners: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Windows at `corners` of pictures of these sizes, and whether any of each is inspected."""
        spans = []
        for axis, own in enumerate(self._shape):
            side = pictures[:, axis : axis + 1]
            places = mirrored(corners[:, axis : axis + 1] + tf.range(images.shape[axis + 1]), side)
            spans.append((places * own // side, ((places + 1) * own + side - 1) // side))
        (top, bottom), (left, right) = spans

        def count(rows: tf.Tensor, columns: tf.Tensor) -> tf.Tensor:
            return gather_cells(self._counts, 0, rows[:, :, None], columns[:, None])

        outside = count(bottom, right) - count(top, right) > count(bottom, left) - count(top, left)
        inside, pixels = tf.cast(~outside, tf.float64)[..., None], tf.cast(images, tf.float64)
        seen = tf.reduce_sum(inside, [1, 2], keepdims=True)
        means = tf.reduce_sum(pixels * inside, [1, 2], keepdims=True) / tf.maximum(seen, 1)
        filled = tf.cast(pixels * inside + means * (1 - inside), images.dtype)
        return tf.ensure_shape(filled, images.shape), tf.reshape(seen, [-1]) > 0

    def cleared(self, maps: tf.Tensor, frames: tf.Tensor) -> tf.Tensor:
        """Returns the maps with 0 in the cells whose middle is outside."""
        middles = []
        for axis, own in enumerate(self._shape):
            edges = cell_edges(frames, axis, tf.shape(maps)[axis + 1])
            side = tf.cast(frames[:, axis : axis + 1], tf.int32)
            middles.append(tf.minimum((edges[:, :-1] + edges[:, 1:]) * own // (2 * side), own - 1))
        outside = gather_cells(self._outside, 0, middles[0][:, :, None], middles[1][:, None])
        inside = 1 - tf.cast(outside, maps.dtype)
        return tf.ensure_shape(
            maps * (inside if maps.shape.rank == 3 else inside[..., None]), maps.shape
        )
