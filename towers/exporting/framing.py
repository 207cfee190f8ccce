"""Puts around a network what `inference/framing.py` does: frames, tiles, ROI and guard."""

from __future__ import annotations

from collections.abc import Callable

import tensorflow as tf

from towers.data.geometry.frame_ops import covered_sizes
from towers.data.geometry.frames import FRAME
from towers.data.geometry.resizing import Size
from towers.errors import UserError
from towers.exporting.network import Network, bare_network
from towers.exporting.roi_ops import RoiOps
from towers.exporting.saved_model import ORIGINAL_SIZE
from towers.exporting.tile_ops import predict_by_tiles
from towers.inference.framing import Framing
from towers.tasks.base import Tensors
from towers.tasks.defect.guard.limits import CAUSE
from towers.tasks.defect.guard.measures import lattice

_TILES_AT_ONCE = 4


def framed_network(
    inner: Network,
    image: tf.TensorSpec,
    framing: Framing,
    typical: Size,
    finish: Callable[[Tensors], Tensors],
) -> Network:
    """`inner` gives the score and the maps. `typical` is the size of the run's pictures."""
    if framing.tile and (further := sorted(set(inner.inputs) - {"image"})):
        raise UserError(f"An export with tiles takes only images, but the model reads {further}.")
    with tf.Graph().as_default() as graph:
        weights, inputs = (
            {name: tf.compat.v1.placeholder(t.dtype, t.shape) for name, t in tensors.items()}
            for tensors in (inner.weights, inner.inputs)
        )
        shape = [None, None, None, image.shape[2]] if framing.tile else [inner.batch, *image.shape]
        inputs["image"] = tf.compat.v1.placeholder(image.dtype, shape)
        roi = RoiOps(framing.roi) if framing.roi else None

        def predict(**given: tf.Tensor) -> dict[str, tf.Tensor]:
            found = inner.apply(inputs | given, weights)
            return {k: tf.ensure_shape(v, inner.outputs[k].shape) for k, v in found.items()}

        if framing.tile:
            at_once = inner.batch or _TILES_AT_ONCE
            found = predict_by_tiles(
                inputs["image"], framing.tile, lambda tiles: predict(image=tiles), at_once, roi
            )
            pixels, covered = inputs["image"], tf.cast(found[FRAME][:, :2], tf.int32)
        else:
            inputs[ORIGINAL_SIZE] = tf.compat.v1.placeholder(tf.int32, [inner.batch, 2])
            covered, frames = _frames(inputs["image"], inputs[ORIGINAL_SIZE], framing, typical)
            pixels = (
                roi.blanked(inputs["image"], covered, covered * 0)[0] if roi else inputs["image"]
            )
            padding = _padding(covered, tuple(image.shape[:2]))
            found = predict(image=pixels, padding=padding) | {FRAME: frames}
        for name in set(found) - {"score", FRAME} if roi else ():
            assert roi
            found[name] = tf.ensure_shape(roi.cleared(found[name], found[FRAME]), found[name].shape)
        if framing.limits:
            found[CAUSE] = framing.limits.causes(pixels, covered, lattice(framing.roi))
        outputs = {name: tf.identity(tensor) for name, tensor in finish(found).items()}
    return bare_network(graph, inputs, weights, outputs, None if framing.tile else inner.batch)


def _padding(covered: tf.Tensor, size: Size) -> tf.Tensor:
    below = tf.range(size[0])[None, :, None] >= covered[:, :1, None]
    beside = tf.range(size[1])[None, None, :] >= covered[:, 1:, None]
    return tf.cast(below | beside, tf.uint8)


def _frames(
    images: tf.Tensor, given: tf.Tensor, framing: Framing, typical: Size
) -> tuple[tf.Tensor, tf.Tensor]:
    """A size of 0 stands for a typical picture that was stretched over the whole input."""
    size = tuple(images.shape[1:3])
    given += tf.zeros([tf.shape(images)[0], 2], tf.int32)  # One row may serve the whole batch.
    is_given = tf.reduce_min(given, 1, keepdims=True) > 0
    originals = tf.where(is_given, given, typical)
    covered = tf.where(is_given, covered_sizes(originals, size, framing.scale), size)
    sides = tf.cast(originals, tf.float32)
    extents = sides * (tf.constant(size, tf.float32) / tf.cast(covered, tf.float32))
    return covered, tf.concat([sides, extents], 1)
