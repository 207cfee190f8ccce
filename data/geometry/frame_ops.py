"""Maps and their frames inside a graph. `frames` has a row for each picture; see `frames.py`."""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf


def cell_starts(frames: tf.Tensor, axis: int, cells: tf.Tensor | int) -> tf.Tensor:
    steps = frames[:, axis + 2 : axis + 3] / tf.cast(cells, tf.float32)
    return tf.cast(tf.range(cells + 1), tf.float32) * steps


def cell_edges(frames: tf.Tensor, axis: int, cells: tf.Tensor | int) -> tf.Tensor:
    edges = tf.floor(cell_starts(frames, axis, cells) + 0.5)
    return tf.cast(tf.minimum(edges, frames[:, axis : axis + 1]), tf.int32)


def gather_cells(
    maps: tf.Tensor, samples: tf.Tensor | int, rows: tf.Tensor, columns: tf.Tensor
) -> tf.Tensor:
    """`maps[samples, rows, columns]`, with indices that are broadcast as in NumPy."""
    shape = tf.shape(maps)
    flat = tf.reshape(maps, [-1, *maps.shape[3:]])
    return tf.gather(flat, (samples * shape[1] + rows) * shape[2] + columns)


def spanning(maps: tf.Tensor, frames: tf.Tensor, grid: Sequence[int]) -> tf.Tensor:
    """Maps of the size `grid` that cover just the picture, without what saw its mirror image."""
    places = []
    for axis, count in enumerate(grid):
        cells = tf.cast(tf.shape(maps)[axis + 1], tf.float32)
        step = frames[:, axis : axis + 1] / frames[:, axis + 2 : axis + 3] * (cells / count)
        places.append(tf.cast((tf.range(count, dtype=tf.float32) + 0.5) * step, tf.int32))
    samples = tf.range(tf.shape(maps)[0])[:, None, None]
    return gather_cells(maps, samples, places[0][:, :, None], places[1][:, None])


def mirrored(places: tf.Tensor, side: tf.Tensor) -> tf.Tensor:
    places %= 2 * side
    return tf.minimum(places, 2 * side - 1 - places)
