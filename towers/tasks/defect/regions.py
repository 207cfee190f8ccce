"""Defects as regions: the connected patches of a defect map, in the original picture's pixels.

It uses ops that ONNX has too. All but the first few work on a list of the marked cells, so a large
map costs little.
"""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from towers.data.geometry.frame_ops import cell_edges, cell_starts, gather_cells

CUT = 0.5
# A faint map is cut this far below its peak, as a share of the map's range. So a region shrinks
# smoothly as its defect fades, and a flagged picture has one even if its map stays below CUT.
_FAINT_DEPTH = 1 / 3
PLACES = 32  # For each picture's regions in an export's outputs.
FIELDS = ("kind", "score", "x", "y", "width", "height", "area")
IN_MILLIMETRES = ("length_mm", "area_mm2")  # Further fields, given a pixel's size.
_JUMPS = 3
_ANGLES = np.arange(32) * np.pi / 32  # A length is taken along each, and so is within 0.12%.


def find_regions(
    heat: tf.Tensor,
    frames: tf.Tensor,
    flagged: tf.Tensor,
    kinds: tf.Tensor | None,
    min_area: int,
    pixel_size: float | None = None,
) -> dict[str, tf.Tensor]:
    """Returns all regions of the flagged pictures. Cells that touch at a corner are joined.

    Each of FIELDS is [pictures, at least PLACES], the strongest first, and padded with 0 or, for
    the kind, with -1. "total" counts them, and "cells" is true where the map belongs to one.
    """
    heat = tf.maximum(tf.cast(heat, tf.float32), 0)
    count, height, width = tf.unstack(tf.shape(heat))
    marked, peaks = _marked(heat, frames, flagged)
    cells, firsts = _connected(marked)
    samples, rows, columns = cells
    values = gather_cells(heat, samples, rows, columns)
    down, across = (cell_edges(frames, axis, n) for axis, n in enumerate((height, width)))
    top, bottom = (tf.gather_nd(down, tf.stack([samples, rows + n], 1)) for n in (0, 1))
    left, right = (tf.gather_nd(across, tf.stack([samples, columns + n], 1)) for n in (0, 1))
    roots = tf.cast(tf.where(tf.equal(firsts, tf.range(tf.size(firsts))))[:, 0], tf.int32)

    def highest(each: tf.Tensor) -> tf.Tensor:
        return tf.gather(tf.tensor_scatter_nd_max(each, firsts[:, None], each), roots)

    def total(each: tf.Tensor) -> tf.Tensor:
        return tf.gather(tf.tensor_scatter_nd_add(each * 0, firsts[:, None], each), roots)

    owners = tf.gather(samples, roots)
    last = tf.gather(tf.cast(frames[:, :2], tf.int32) - 1, owners)
    x, y = tf.minimum(-highest(-left), last[:, 1]), tf.minimum(-highest(-top), last[:, 0])
    regions = {
        "score": highest(values),
        "x": x,
        "y": y,
        "width": tf.maximum(highest(right) - x, 1),
        "height": tf.maximum(highest(bottom) - y, 1),
        "area": tf.maximum(total((bottom - top) * (right - left)), 1),
        "kind": x * 0,
    }
    if pixel_size:
        ahead, behind = _reaches(tf.stack([left, top], 1), tf.stack([right, bottom], 1))
        regions["length_mm"] = pixel_size * tf.reduce_max(highest(ahead) + highest(behind), 1)
        regions["area_mm2"] = pixel_size**2 * tf.cast(regions["area"], tf.float32)
    if kinds is not None:
        _, kind_rows, kind_columns = tf.unstack(tf.shape(kinds)[:3])
        places = (samples, rows * kind_rows // height, columns * kind_columns // width)
        under = tf.cast(gather_cells(kinds, *places), tf.float32)
        votes = [total(odds * values) for odds in tf.unstack(under, axis=1)]
        regions["kind"] = tf.argmax(tf.stack(votes, 1), 1, tf.int32)
    is_kept = tf.gather(flagged, owners) & (regions["area"] >= min_area)
    is_kept &= regions["score"] >= tf.minimum(CUT, tf.gather(peaks, owners))
    regions["kind"] += 1
    found = _strongest(regions, is_kept & tf.equal(owners, tf.range(count)[:, None]))
    kept = tf.gather(tf.scatter_nd(roots[:, None], is_kept, tf.shape(firsts)), firsts)
    shown = tf.scatter_nd(tf.stack(cells, 1), kept, tf.shape(heat))
    return found | {"kind": found["kind"] - 1, "cells": shown}


def _reaches(starts: tf.Tensor, ends: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """How far each cell reaches along each of the angles, and against it."""
    directions = np.stack([np.cos(_ANGLES), np.sin(_ANGLES)]).astype(np.float32)

    def along(points: tf.Tensor, axes: np.ndarray) -> tf.Tensor:  # A product could be rounded.
        return tf.reduce_sum(tf.cast(points, tf.float32)[..., None] * axes / 2, 1)

    middle, half = along(starts + ends, directions), along(ends - starts, np.abs(directions))
    return half + middle, half - middle


def _marked(heat: tf.Tensor, frames: tf.Tensor, flagged: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """A picture that is not flagged has just its first cell marked, so that no list is empty."""
    rows, columns = (cell_starts(frames, n, tf.shape(heat)[n + 1])[:, :-1] for n in (0, 1))
    shown = (rows < frames[:, :1])[:, :, None] & (columns < frames[:, 1:2])[:, None]
    strengths = heat * tf.cast(shown, heat.dtype)
    peaks = tf.reduce_max(strengths, [1, 2], keepdims=True)
    lowest = tf.reduce_min(tf.where(strengths > 0, strengths, peaks), [1, 2], keepdims=True)
    marked = shown & (strengths >= tf.minimum(CUT, peaks - _FAINT_DEPTH * (peaks - lowest)))
    is_first = (rows <= 0)[:, :, None] & (columns <= 0)[:, None]
    flagged = flagged[:, None, None]
    return (marked & flagged) | (is_first & ~flagged), tf.reshape(peaks, [-1])


def _connected(marked: tf.Tensor) -> tuple[list[tf.Tensor], tf.Tensor]:
    """Each marked cell's sample, row and column; and the place of its region's first cell."""
    padded = tf.pad(tf.cast(marked, tf.int32), [[0, 0], [0, 1], [1, 1]])
    flat, width = tf.reshape(padded, [-1]), tf.shape(padded)[2]
    places = tf.cast(tf.where(padded > 0), tf.int32)
    samples, rows, columns = (places[:, axis] for axis in range(3))
    beside = (samples * tf.shape(padded)[1] + rows) * width + columns
    beside += tf.stack([1, width - 1, width, width + 1])[:, None]
    own = tf.range(tf.size(samples))
    # Four neighbours of each cell, by their places in the list. A missing one is the cell itself.
    others = tf.where(tf.gather(flat, beside) > 0, tf.gather(tf.cumsum(flat), beside) - 1, own)

    def join(firsts: tf.Tensor) -> list[tf.Tensor]:
        theirs = tf.gather(firsts, others)
        later, earlier = (tf.reshape(f(firsts, theirs), [-1]) for f in (tf.maximum, tf.minimum))
        firsts = tf.tensor_scatter_nd_min(firsts, later[:, None], earlier)
        for _ in range(_JUMPS):
            firsts = tf.gather(firsts, firsts)
        return [firsts]

    def is_split(firsts: tf.Tensor) -> tf.Tensor:
        return tf.reduce_any(tf.not_equal(tf.gather(firsts, others), firsts))

    (firsts,) = tf.while_loop(is_split, join, [own], [tf.TensorShape([None])])
    return [samples, rows, columns - 1], firsts


def _strongest(regions: dict[str, tf.Tensor], belongs: tf.Tensor) -> dict[str, tf.Tensor]:
    """`belongs` is [samples, regions]. Sorting by area first settles ties between scores."""
    by_area = tf.math.top_k(tf.cast(regions["area"], tf.float32), tf.size(regions["area"])).indices
    keys = tf.gather(tf.where(belongs, regions["score"], -1.0), by_area, axis=1)
    keys = tf.pad(keys, [[0, 0], [0, PLACES]], constant_values=-1.0)
    total = tf.reduce_sum(tf.cast(belongs, tf.int32), 1)
    best, places = tf.math.top_k(keys, tf.maximum(tf.reduce_max(total), PLACES))
    chosen = tf.gather(by_area, tf.minimum(places, tf.size(by_area) - 1))
    return {"total": total} | {
        name: tf.gather(values, chosen) * tf.cast(best >= 0, values.dtype)
        for name, values in regions.items()
    }
