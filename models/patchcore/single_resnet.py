"""The PatchCore of runs whose settings have the option `resnet`: one ResNet, plain distances."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tf_slim as slim

from towers import Collect, Context, Outputs, Source, Stage
from towers.data.feeding.sampler import evenly_spaced
from towers.models.backbones.resnet_trunk import trunk_features, trunk_weights
from towers.models.cells import enlarge
from towers.models.common import upcast
from towers.models.memory.bank import k_center_greedy

_CANDIDATES = 100_000  # Patches to choose from, of which each image offers an equal share.
_STEEPNESS = 4  # Of the curve from distance to score.
_MOST_TRIED = 64  # Images, for the usual distance.


class SingleResNet:
    def __init__(self, pretrained: str, resnet: str, size: int) -> None:
        self._pretrained, self._resnet, self._size = pretrained, resnet, size
        self._offered = 0  # Patches of each image, to choose from. A trained run needs none.

    def stages(self) -> Sequence[Stage]:
        collect = Collect(self._fit, gathers="patches")
        return [Stage("remember", scopes="memory", batch_size=4, collect=collect)]

    def suit(self, source: Source) -> None:
        self._offered = max(_CANDIDATES // len(source), 1)

    def weights(self) -> Mapping[str, np.ndarray]:
        return trunk_weights(self._resnet, self._pretrained)

    def tower(self, batch: Mapping[str, tf.Tensor], context: Context) -> Outputs:
        image = batch["image"]
        # One image at a time, so that no slicing of the batch can round a patch differently:
        # the least difference would send the choice of patches down another path.
        images = tf.split(image, image.shape[0]) if image.shape[0] else [image]
        patches = tf.concat([self._patches(each, context) for each in images], 0)
        height, width, channels = patches.shape[1:]
        rows = tf.reshape(patches, [-1, height * width, channels])
        memory = _remembered("patches", [self._size, channels], 0, rows.dtype)
        usual = _remembered("usual_distance", [], 1, rows.dtype)

        nearness = 2 * tf.einsum("npc,mc->npm", rows, memory) - tf.reduce_sum(memory**2, 1)
        squares = tf.reduce_sum(rows**2, 2) - tf.reduce_max(nearness, 2)
        distances = tf.reshape(tf.sqrt(tf.maximum(squares, 0)), [-1, height, width, 1]) / usual
        # Smooths. A ResNet centres a cell on its corner, which an even window also makes up for.
        distances = slim.avg_pool2d(distances, 4, stride=1, padding="SAME")
        mask = 1 - 1 / (1 + distances[..., 0] ** _STEEPNESS)

        predictions = {"score": tf.reduce_max(mask, [1, 2]), "mask": mask}
        if self._offered:
            lots = context.random_uniform([height * width])
            offered = tf.math.top_k(lots, min(self._offered, height * width)).indices
            predictions["patches"] = tf.gather(rows, offered, batch_dims=1)
        return Outputs({"distance": distances}, predictions)

    def _patches(self, image: tf.Tensor, context: Context) -> tf.Tensor:
        """Each cell's features from two layers, averaged over its neighbours."""
        fine, coarse = (
            slim.avg_pool2d(upcast(each), 3, stride=1, padding="SAME")
            for each in trunk_features(self._resnet, image, context)
        )
        coarse = slim.avg_pool2d(enlarge(coarse, 2, fine), 2, stride=1, padding="SAME")
        return tf.concat([fine, coarse], -1)

    def _fit(self, collected: dict[str, Any], weights: dict[str, Any]) -> dict[str, Any]:
        patches, usual = _remember(collected["patches"], self._size)
        return {"memory/patches": patches, "memory/usual_distance": usual}


def _remembered(name: str, shape: list[int], first: float, dtype: tf.DType) -> tf.Tensor:
    initializer = tf.compat.v1.constant_initializer(first)
    return tf.compat.v1.get_variable(f"memory/{name}", shape, dtype, initializer, trainable=False)


def _remember(patches: np.ndarray, count: int) -> tuple[np.ndarray, float]:
    """From [images, patches, channels]: `count` patches, and how far a good image's farthest lies.

    For that distance an image may use only the patches of the others, as a new image would.
    """
    images, each, channels = patches.shape
    candidates = patches.reshape(-1, channels)
    chosen = k_center_greedy(candidates, count)
    memory, owners, farthest = candidates[chosen], chosen // each, []
    for image in evenly_spaced(images, _MOST_TRIED):
        others, own = memory[owners != image].astype(float), patches[image].astype(float)
        if len(others):
            squares = (own**2).sum(1)[:, None] - 2 * own @ others.T + (others**2).sum(1)
            farthest.append(np.sqrt(max(squares.min(1).max(), 0)))
    # Identical images have no distance between them, and anything but rounding is then unusual.
    least = 0.01 * float(np.linalg.norm(memory, axis=1).mean()) + 1e-6
    return memory, max(float(np.quantile(farthest or [0], 0.9)), least)
