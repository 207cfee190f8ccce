"""Large pictures as overlapping tiles, inside a graph: cutting them, and joining their maps."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from towers.data.geometry.fitting import Tensors
from towers.data.geometry.frame_ops import gather_cells, mirrored
from towers.data.geometry.resizing import Size
from towers.data.geometry.roi_ops import RoiOps
from towers.data.geometry.tiles import ALIGNMENT, overlap_of
from towers.errors import UserError

_AT_ONCE = 4
_MOST_OVERLAPPING = 3  # Two neighbours, and the last tile, which is moved back to fit.


@dataclass(frozen=True)
class Tiles:
    """Takes the place of a `Stretch`. Pictures keep their pixels, so every size is at scale."""

    size: Size

    def is_at_scale(self, sizes: tf.Tensor) -> tf.Tensor:
        return sizes[:, 0] >= 0

    def place(self, pictures: tf.Tensor) -> tf.Tensor:
        return pictures

    def frames(self, sizes: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return sizes, tf.cast(tf.concat([sizes, self._padded(sizes)], 1), tf.float32)

    def inputs(self, images: tf.Tensor, covered: tf.Tensor, roi: RoiOps | None) -> Tensors:
        return {"image": images}

    def predict(
        self,
        pictures: tf.Tensor,
        network: Callable[[Tensors], Tensors],
        like: Tensors,
        roi: RoiOps | None,
    ) -> Tensors:
        """Runs the network on a few tiles at a time. `like` has the shapes of its results."""
        at_once = like["score"].shape[0] or _AT_ONCE
        size = tf.shape(pictures)[1:3]
        down, across = map(tf.size, self._starts(size))
        total = tf.shape(pictures)[0] * down * across

        # Plain tensors grow here, since the converter to ONNX cannot take this loop's lists.
        def run(first: tf.Tensor, done: Tensors) -> tuple[Any, ...]:
            tiles, seen = self.cut(pictures, tf.minimum(first + tf.range(at_once), total - 1), roi)
            tiles = tf.reshape(tiles, [at_once, *self.size, pictures.shape[3]])
            found = {**network({"image": tiles}), "seen": seen}
            return first + at_once, {k: tf.concat([done[k], found[k]], 0) for k in done}

        like = {**like, "seen": like["score"]}
        shapes = {name: tf.TensorShape([None, *t.shape[1:]]) for name, t in like.items()}
        _, done = tf.while_loop(
            lambda first, _: first < total,
            run,
            (0, {name: tf.zeros([1, *t.shape[1:]], t.dtype) for name, t in like.items()}),
            (tf.TensorShape([]), shapes),
            parallel_iterations=1,
        )
        return self.join({name: rows[1 : total + 1] for name, rows in done.items()}, size)

    def cut(
        self, pictures: tf.Tensor, numbers: tf.Tensor, roi: RoiOps | None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns tiles by their numbers, row by row, and 1 for each that is at all inspected."""
        size = tf.shape(pictures)[1:3]
        down, across = self._starts(size)
        each = tf.size(down) * tf.size(across)
        rows, columns = numbers % each // tf.size(across), numbers % tf.size(across)
        corners = tf.stack([tf.gather(down, rows), tf.gather(across, columns)], 1)
        ys, xs = (mirrored(corners[:, n : n + 1] + tf.range(self.size[n]), size[n]) for n in (0, 1))
        tiles = gather_cells(
            pictures, (numbers // each)[:, None, None], ys[:, :, None], xs[:, None]
        )
        tiles = tf.ensure_shape(tiles, [None, *self.size, pictures.shape[3]])
        if roi is None:
            return tiles, tf.ones_like(numbers, tf.float32)
        tiles, is_seen = roi.blanked(tiles, corners * 0 + size, corners)
        return tiles, tf.cast(is_seen, tf.float32)

    def join(self, tiles: Tensors, size: tf.Tensor) -> Tensors:
        """The inverse of `cut`. `tiles` has a row for each: its score, its maps, and "seen"."""
        (down, across), maps = self._starts(size), dict(tiles)
        seen, scores = maps.pop("seen"), maps.pop("score")
        scores = tf.reshape(
            tf.where(seen > 0, scores, tf.float32.min), [-1, tf.size(down) * tf.size(across)]
        )
        # A maximum may pass over a NaN, and a product does not.
        joined = {"score": tf.reduce_max(scores, 1) + tf.reduce_sum(scores * 0, 1)}
        for name, cells in maps.items():
            cells *= tf.reshape(seen, [-1] + [1] * (cells.shape.rank - 1))
            joined[name] = _joined(cells, tf.shape(scores)[0], (down, across), self.size)
        return joined

    def _padded(self, sizes: tf.Tensor) -> tf.Tensor:
        return tf.maximum((sizes + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT, self.size)

    def _starts(self, size: tf.Tensor) -> list[tf.Tensor]:
        """Returns where the tiles start, down and across, as `Tiling.starts` does for training."""
        starts = []
        for side, last in zip(self.size, tf.unstack(self._padded(size) - self.size), strict=True):
            stride = side - overlap_of(side)
            starts.append(tf.minimum(tf.range((last + stride - 1) // stride + 1) * stride, last))
        return starts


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
    if side % cells or ALIGNMENT % (side // cells):
        raise UserError(
            f"The model turns a tile's side of {side} pixels into {cells} cells, so the maps of "
            f"neighbouring tiles do not line up. --tile needs cells whose side divides {ALIGNMENT}."
        )
    # A tile's weight fades towards its edges, where it sees the least around a cell. So the
    # joined map has no step, even where each tile is normalised by its own statistics.
    middles = (np.arange(cells, dtype=np.float32) + 0.5) * (side / cells)
    fade = np.minimum(np.minimum(middles, side - middles) / overlap_of(side), 1) ** 2
    starts //= side // cells
    offsets = tf.range(starts[-1] + cells)[:, None] - starts
    within = tf.maximum(tf.minimum(offsets, cells - 1), 0)
    fades = tf.gather(fade, within) * tf.cast(tf.equal(offsets, within), tf.float32)
    weights, tiles = tf.math.top_k(
        tf.pad(fades, [[0, 0], [0, _MOST_OVERLAPPING]]), _MOST_OVERLAPPING
    )
    tiles = tf.minimum(tiles, tf.size(starts) - 1)
    offsets = tf.range(tf.shape(tiles)[0])[:, None] - tf.gather(starts, tiles)
    places = tiles * cells + tf.maximum(tf.minimum(offsets, cells - 1), 0)
    return places, weights / tf.reduce_sum(weights, 1, keepdims=True)
