"""Rearranges a batch's pixels into tiles or patches and back, with a quick dense gradient."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from towers.convolution.dft_plan import Pair
from towers.internals.custom_gradients import with_gradient

NOWHERE = -1


def gather_pixels(
    rows: tf.Tensor, shape: Pair, sources: np.ndarray, batch: int | tf.Tensor
) -> tf.Tensor:
    """From rows in the order [shape[0], batch, shape[1]] to [len(sources), batch, sources' width].

    A row holds one pixel's channels. `sources` describes one image: for each row of the result,
    the flat index into `shape` that it copies, or NOWHERE for zeros.
    """
    flat, width = sources.ravel(), sources.shape[1]

    def gradient(upstream: tf.Tensor) -> list[tf.Tensor]:
        # Most rows have one copy. Gathering that and adding the rest beats a segment sum.
        copies = np.flatnonzero(flat != NOWHERE)
        copied, earliest = np.unique(flat[copies], return_index=True)
        first = np.full(shape, NOWHERE)
        first.flat[copied] = copies[earliest]
        sums = _gather(upstream, _in_batch(first, width, batch))
        if not (further := np.delete(copies, earliest)[None]).size:
            return [sums]
        terms = _gather(upstream, _in_batch(further, width, batch))
        if rows.dtype == tf.bfloat16:  # Or the sum would round after every term.
            sums, terms = tf.cast(sums, tf.float32), tf.cast(terms, tf.float32)
        sums = tf.tensor_scatter_nd_add(sums, _in_batch(flat[further], shape[1], batch), terms)
        return [tf.cast(sums, rows.dtype)]

    return with_gradient(_gather(rows, _in_batch(sources, shape[1], batch)), [rows], gradient)


def window_pixels(size: Pair, window: Pair, counts: Pair, step: Pair, start: Pair) -> np.ndarray:
    """[place in a window, window]: the pixels that a grid of windows covers in an image."""
    ys, xs = (
        np.arange(window[axis])[:, None] + np.arange(counts[axis]) * step[axis] + start[axis]
        for axis in (0, 1)
    )
    ys, xs = ys[:, None, :, None], xs[:, None, :]
    inside = (ys >= 0) & (ys < size[0]) & (xs >= 0) & (xs < size[1])
    return np.where(inside, ys * size[1] + xs, NOWHERE).reshape(window[0] * window[1], -1)


def _gather(rows: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
    """A negative index gives zeros. A row of zeros to gather from would cost a copy of all rows."""
    return tf.gather_nd(rows, indices, bad_indices_policy="IGNORE")


def _in_batch(indices: np.ndarray, width: int, batch: int | tf.Tensor) -> tf.Tensor:
    """From [a, b] flat indices into one image's rows to a column, ordered [a, batch, b], for all.

    `width` is the number of rows that each image has side by side. NOWHERE stays negative.
    """
    outer, inner = np.divmod(indices.astype(np.int32)[:, None], width)
    if tf.is_tensor(batch):
        return tf.reshape((outer * batch + tf.range(batch)[:, None]) * width + inner, [-1, 1])
    images = np.arange(batch, dtype=np.int32)[:, None]
    return tf.constant(((outer * batch + images) * width + inner).reshape(-1, 1))
