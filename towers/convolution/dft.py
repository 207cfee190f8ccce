"""A stride-1 convolution as matrix products in the frequency domain.

Overlapping tiles are gathered as [y in tile, x in tile, tile, channel]. In that order the
transform down, the transform across and the product of each frequency are all plain matrix
products on a reshaped tensor, which is what a CPU does fastest, forward and backward.
"""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from towers.convolution.dft_plan import Pair, Tiling
from towers.convolution.gathering import gather_pixels, window_pixels
from towers.internals.custom_gradients import detached, with_gradient

# A graph's collection of (kernel, its spectrum), for whoever can compute a spectrum once.
SPECTRA = "dft_spectra"


def dft_conv2d(
    inputs: tf.Tensor, kernel: tf.Tensor, tiling: Tiling, start: Pair, size: Pair
) -> tf.Tensor:
    """Outputs of `size`, the first from the window at `start`. Only the batch may be unknown."""
    (_, height, width, channels), filters = inputs.shape, kernel.shape[-1]
    batch, counts = inputs.shape[0] or tf.shape(inputs)[0], tiling.counts(size)
    sources = window_pixels((height, width), tiling.window, counts, tiling.block, start)
    windows = gather_pixels(tf.reshape(inputs, [-1, channels]), (1, height * width), sources, batch)

    left = _transform(windows, *tiling.matrices("input"))
    right = _kernel_spectrum(kernel, tiling)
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

    covered = window_pixels(size, tiling.block, counts, tiling.block, (0, 0))
    places = np.argsort(covered, axis=None)[None, -size[0] * size[1] :]
    return tf.reshape(gather_pixels(blocks, covered.shape, places, batch), [batch, *size, filters])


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
            made.append(detached(_transform(kernel, *matrices)))
        kernel.graph.add_to_collection(SPECTRA, (origin, made[0]))
    return with_gradient(
        made[0], [kernel], lambda upstream: [tf.reshape(_invert(upstream, *matrices), kernel.shape)]
    )


def _product(left: tf.Tensor, right: tf.Tensor) -> tf.Tensor:
    """A matrix product that is done with `right`, the kernel's spectrum, before its gradient.

    The two are the largest tensors of a step, and this way never take up memory together.
    """

    def gradient(upstream: tf.Tensor) -> list[tf.Tensor]:
        by_left = tf.matmul(upstream, right, transpose_b=True)
        with tf.control_dependencies([by_left]):
            return [by_left, tf.matmul(left, upstream, transpose_a=True)]

    return with_gradient(tf.matmul(left, right), [left, right], gradient)


def _transform(tiles: tf.Tensor, down: np.ndarray, across: np.ndarray) -> tf.Tensor:
    return _multiply(across, _multiply(down, tiles), groups=len(down) // 2)


def _invert(spectrum: tf.Tensor, down: np.ndarray, across: np.ndarray) -> tf.Tensor:
    return _multiply(down.T, _multiply(across.T, spectrum, groups=len(down) // 2))


def _multiply(matrix: np.ndarray, values: tf.Tensor, groups: int = 1) -> tf.Tensor:
    """Apply `matrix` to the leading axis of each of the equal `groups` of `values`."""
    leading = [groups] if groups > 1 else []  # A plain product is faster than a batch of one.
    values = tf.reshape(values, [*leading, matrix.shape[1], -1])
    return tf.matmul(tf.constant(matrix, values.dtype), values)
