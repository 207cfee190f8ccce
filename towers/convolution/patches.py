"""A convolution as one matrix product: every window's pixels in a row, times the kernel.

oneDNN copies the kernel into a layout of its own for each call. On a small feature map with many
channels, that takes longer than the arithmetic.
"""

from __future__ import annotations

import tensorflow as tf

from towers.convolution.dft_plan import Pair
from towers.convolution.gathering import gather_pixels, window_pixels


def patch_conv2d(
    inputs: tf.Tensor, kernel: tf.Tensor, strides: Pair, start: Pair, size: Pair
) -> tf.Tensor:
    """Outputs of `size`, the first from the window at `start`. Only the batch may be unknown."""
    (_, height, width, channels), (rows, columns, _, filters) = inputs.shape, kernel.shape
    batch = inputs.shape[0] or tf.shape(inputs)[0]
    sources = window_pixels((height, width), (rows, columns), size, strides, start).T.reshape(1, -1)
    patches = gather_pixels(tf.reshape(inputs, [-1, channels]), (1, height * width), sources, batch)
    depth = rows * columns * channels
    outputs = tf.matmul(tf.reshape(patches, [-1, depth]), tf.reshape(kernel, [depth, filters]))
    return tf.reshape(outputs, [batch, *size, filters])
