"""Scoring by tiles, as `data/geometry/tiles.py` lays them out, inside a graph."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from towers.data.geometry.frame_ops import gather_cells, mirrored
from towers.data.geometry.frames import FRAME
from towers.data.geometry.resizing import Size
from towers.data.geometry.tiles import ALIGNMENT, cell_size, fade_of, overlap_of
from towers.exporting.roi_ops import RoiOps
from towers.tasks.base import Tensors

_MOST_OVERLAPPING = 3  # Two neighbours, and the last tile, which is moved back to fit.


def predict_by_tiles(
    images: tf.Tensor,
    tile: Size,
    predict: Callable[[tf.Tensor], Tensors],
    at_once: int,
    roi: RoiOps | None,
) -> dict[str, tf.Tensor]:
    """The score, the joined maps and the frame of pictures of one size, whichever that is."""
    count, size = tf.shape(images)[0], tf.shape(images)[1:3]
    padded = tf.maximum((size + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT, tile)
    down, across = (_starts(padded[axis], tile[axis]) for axis in (0, 1))
    each = tf.size(down) * tf.size(across)

    def some_tiles(numbers: tf.Tensor) -> dict[str, tf.Tensor]:
        rows, columns = numbers % each // tf.size(across), numbers % tf.size(across)
        corners = tf.stack([tf.gather(down, rows), tf.gather(across, columns)], 1)
        ys, xs = (mirrored(corners[:, n : n + 1] + tf.range(tile[n]), size[n]) for n in (0, 1))
        tiles = gather_cells(images, (numbers // each)[:, None, None], ys[:, :, None], xs[:, None])
        tiles = tf.ensure_shape(tiles, [at_once, *tile, images.shape[3]])
        if roi is None:
            return dict(predict(tiles))
        tiles, is_seen = roi.blanked(tiles, corners * 0 + size, corners)
        found, seen = dict(predict(tiles)), tf.cast(is_seen, tf.float32)
        score = tf.where(is_seen, found.pop("score"), tf.float32.min)
        maps = {k: v * tf.reshape(seen, [-1] + [1] * (v.shape.rank - 1)) for k, v in found.items()}
        return {"score": score, **maps}

    # Plain tensors grow here, since the converter to ONNX cannot take this loop's lists.
    def run(first: tf.Tensor, done: dict[str, tf.Tensor]) -> tuple[Any, ...]:
        found = some_tiles(tf.minimum(first + tf.range(at_once), count * each - 1))
        return first + at_once, {k: tf.concat([rows, found[k]], 0) for k, rows in done.items()}

    like = some_tiles(tf.range(at_once))
    _, done = tf.while_loop(
        lambda first, _: first < count * each,
        run,
        (0, {name: tf.zeros([1, *t.shape[1:]], t.dtype) for name, t in like.items()}),
        (tf.TensorShape([]), {k: tf.TensorShape([None, *t.shape[1:]]) for k, t in like.items()}),
        parallel_iterations=1,
    )
    predictions = {}
    for name, rows in done.items():
        rows = rows[1 : count * each + 1]
        if name == "score":
            predictions[name] = tf.reduce_max(tf.reshape(rows, [count, each]), 1)
        else:
            predictions[name] = _joined(rows, count, (down, across), tile)
    frame = tf.cast(tf.concat([size, padded], 0), tf.float32)
    return predictions | {FRAME: tf.tile(frame[None], [count, 1])}


def _starts(padded: tf.Tensor, side: int) -> tf.Tensor:
    stride, last = side - overlap_of(side), padded - side
    return tf.minimum(tf.range((last + stride - 1) // stride + 1) * stride, last)


def _joined(
    tiles: tf.Tensor, count: tf.Tensor, starts: tuple[tf.Tensor, tf.Tensor], tile: Size
) -> tf.Tensor:
    """[tiles, h, w, ...] as [count, H, W, ...]: blended first down and then across."""
    height, width, *depth = tiles.shape[1:]
    down, across = map(tf.size, starts)
    maps = tf.transpose(
        tf.reshape(tiles, [count, down, across, height, width, -1]), [0, 1, 3, 2, 4, 5]
    )
    maps = tf.reshape(maps, [count, down * height, across * width, *(depth or [1])])
    for axis, cells in enumerate((height, width)):
        places, weights = _taps(starts[axis], tile[axis], cells)
        maps = tf.add_n(
            [
                tf.gather(maps, places[:, tap], axis=axis + 1)
                * tf.reshape(weights[:, tap], [-1] + [1] * (2 - axis))
                for tap in range(_MOST_OVERLAPPING)
            ]
        )
    return maps if depth else maps[..., 0]


def _taps(starts: tf.Tensor, side: int, cells: int) -> tuple[tf.Tensor, tf.Tensor]:
    """For each cell along a side of the picture, the tiles' cells that lie on it, and weights."""
    starts //= cell_size(side, cells)
    offsets = tf.range(starts[-1] + cells)[:, None] - starts
    within = tf.maximum(tf.minimum(offsets, cells - 1), 0)
    fades = tf.gather(fade_of(side, cells), within) * tf.cast(tf.equal(offsets, within), tf.float32)
    weights, tiles = tf.math.top_k(
        tf.pad(fades, [[0, 0], [0, _MOST_OVERLAPPING]]), _MOST_OVERLAPPING
    )
    tiles = tf.minimum(tiles, tf.size(starts) - 1)
    offsets = tf.range(tf.shape(tiles)[0])[:, None] - tf.gather(starts, tiles)
    places = tiles * cells + tf.maximum(tf.minimum(offsets, cells - 1), 0)
    return places, weights / tf.reduce_sum(weights, 1, keepdims=True)
