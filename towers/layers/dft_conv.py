"""A stride-1 SAME convolution as matrix products in the frequency domain.

Overlapping tiles are gathered as [y in tile, x in tile, tile, channel]. In that order the
transform down, the transform across and the product of each frequency are all plain matrix
products on a reshaped tensor, which is what a CPU does fastest, forward and backward.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from towers.layers.dft_plan import Pair, Tiling


def dft_conv2d(inputs: tf.Tensor, kernel: tf.Tensor, tiling: Tiling) -> tf.Tensor:
    """Equal to `tf.nn.conv2d(inputs, kernel, 1, "SAME")`. Only the batch size may be unknown."""
    _, height, width, channels = inputs.shape
    filters = kernel.shape[-1]
    with tf.name_scope("dft_conv2d"):
        batch = inputs.shape[0] or tf.shape(inputs)[0]
        window_pixels, block_pixels, pixel_places = _indices(tiling, batch, (height, width))

        windows = _gather_repeating(tf.reshape(inputs, [-1, channels]), window_pixels)
        left = _transform(windows, *tiling.matrices("input"))
        right = _kernel_spectrum(tf.convert_to_tensor(kernel), tiling)
        if tiling.compact:
            left = tf.reshape(left, [2 * tiling.frequencies, 2, -1, channels])
            left = tf.transpose(left, [0, 2, 1, 3])
            products, depth = tiling.frequencies, 2 * channels
        else:
            products, depth = 3 * tiling.frequencies, channels
        spectrum = _product(
            tf.reshape(left, [products, -1, depth]), tf.reshape(right, [products, depth, filters])
        )
        blocks = tf.reshape(_invert(spectrum, *tiling.matrices("output")), [-1, filters])
        outputs = _gather_distinct(blocks, pixel_places, inverse=block_pixels)
        return tf.reshape(outputs, [batch, height, width, filters])


def _kernel_spectrum(kernel: tf.Tensor, tiling: Tiling) -> tf.Tensor:
    """Made once for all towers that copy one read of the variable. Each has its own gradient."""
    matrices, origin, dtypes = tiling.matrices("kernel"), kernel, [kernel.dtype]
    while origin.op.type in ("Identity", "Cast"):
        origin = origin.op.inputs[0]
        dtypes.append(origin.dtype)
    made = kernel.graph.get_collection_ref(("dft_spectrum", origin.ref(), tiling, *dtypes))
    if not made:
        # Beside the kernel, since the caller may be inside a tf.cond that others cannot see into.
        with kernel.graph.as_default(), kernel.graph.control_dependencies(None):
            made.append(tf.stop_gradient(_transform(kernel, *matrices)))

    @tf.custom_gradient
    def adopt(kernel: tf.Tensor, spectrum: tf.Tensor) -> tuple[tf.Tensor, Callable[..., Any]]:
        def gradient(upstream: tf.Tensor) -> tuple[tf.Tensor, None]:
            return tf.reshape(_invert(upstream, *matrices), kernel.shape), None

        return tf.identity(spectrum), gradient

    return adopt(kernel, made[0])


@tf.custom_gradient
def _product(left: tf.Tensor, right: tf.Tensor) -> tuple[tf.Tensor, Callable[..., Any]]:
    """A matrix product that is done with `right`, the kernel's spectrum, before its gradient.

    The two are the largest tensors of a step, and this way never take up memory together.
    """

    def gradient(upstream: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        by_left = tf.matmul(upstream, right, transpose_b=True)
        with tf.control_dependencies([by_left]):
            return by_left, tf.matmul(left, upstream, transpose_a=True)

    return tf.matmul(left, right), gradient


def _transform(tiles: tf.Tensor, down: np.ndarray, across: np.ndarray) -> tf.Tensor:
    return _multiply(across, _multiply(down, tiles), groups=len(down) // 2)


def _invert(spectrum: tf.Tensor, down: np.ndarray, across: np.ndarray) -> tf.Tensor:
    return _multiply(down.T, _multiply(across.T, spectrum, groups=len(down) // 2))


def _multiply(matrix: np.ndarray, values: tf.Tensor, groups: int = 1) -> tf.Tensor:
    """Apply `matrix` to the leading axis of each of the equal `groups` of `values`."""
    values = tf.reshape(values, [groups, matrix.shape[1], -1])
    return tf.matmul(tf.constant(matrix[None], values.dtype), values)


def _indices(tiling: Tiling, batch: int | tf.Tensor, size: Pair) -> tuple[tf.Tensor, ...]:
    """The pixel at each place of the windows and of the blocks, and each pixel's place in a block.

    A place outside the image gets the index after the last pixel.
    """
    (height, width), (down, across) = size, tiling.counts(size)
    images, outside = tf.range(batch)[:, None], batch * height * width

    def pixels(extent: Pair, margin: Pair) -> tf.Tensor:
        ys = np.arange(extent[0])[:, None, None] + np.arange(down) * tiling.block[0] - margin[0]
        xs = np.arange(extent[1])[:, None, None] + np.arange(across) * tiling.block[1] - margin[1]
        rows = tf.where((ys >= 0) & (ys < height), (images * height + ys) * width, outside)
        columns = tf.where((xs >= 0) & (xs < width), xs.astype(np.int32), outside)
        index = tf.reshape(rows, [extent[0], 1, -1, 1]) + columns
        return tf.reshape(tf.minimum(index, outside), [-1])

    tiles = batch * down * across
    tile_y, y = np.divmod(np.arange(height, dtype=np.int32), tiling.block[0])
    tile_x, x = np.divmod(np.arange(width, dtype=np.int32), tiling.block[1])
    rows = y * tiling.block[1] * tiles + (images * down + tile_y) * across
    places = tf.reshape(rows[:, :, None] + (x * tiles + tile_x), [-1])
    margin = (tiling.kernel[0] - 1) // 2, (tiling.kernel[1] - 1) // 2
    return pixels(tiling.window, margin), pixels(tiling.block, (0, 0)), places


def _gather_or_zero(rows: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
    return tf.gather(tf.concat([rows, tf.zeros([1, rows.shape[1]], rows.dtype)], 0), indices)


def _gather_repeating(rows: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
    """Gather rows that may repeat, with a dense gradient."""

    @tf.custom_gradient
    def gather(rows: tf.Tensor) -> tuple[tf.Tensor, Callable[..., tf.Tensor]]:
        def gradient(upstream: tf.Tensor) -> tf.Tensor:
            count = tf.shape(rows)[0]
            kept = tf.where(indices < count, indices, -1)  # The sum drops negative indices.
            if rows.dtype == tf.bfloat16:  # Or the sum would round after every term.
                upstream = tf.cast(upstream, tf.float32)
            return tf.cast(tf.math.unsorted_segment_sum(upstream, kept, count), rows.dtype)

        return _gather_or_zero(rows, indices), gradient

    return gather(rows)


def _gather_distinct(rows: tf.Tensor, indices: tf.Tensor, inverse: tf.Tensor) -> tf.Tensor:
    """Gather rows that do not repeat, so that the gradient is a gather too."""

    @tf.custom_gradient
    def gather(rows: tf.Tensor) -> tuple[tf.Tensor, Callable[..., tf.Tensor]]:
        return tf.gather(rows, indices), lambda upstream: _gather_or_zero(upstream, inverse)

    return gather(rows)
