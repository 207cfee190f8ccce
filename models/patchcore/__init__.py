"""PatchCore, which learns from good parts alone.

It follows Roth, Pemula, Zepeda, Schölkopf, Brox and Gehler (CVPR, 2022): remember a spread-out
choice of the patches of good images, and judge a new patch by its distance to the nearest.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tf_slim as slim

from towers import Collect, Context, Model, Outputs, Source, Stage, UserError
from towers.data.scan.sizes import Sizes
from towers.models.backbones.frozen_resnet import (
    RESNET18,
    frozen_features,
    frozen_weights,
    layout_of,
)
from towers.models.cells import enlarge
from towers.models.common import shrunk_size, upcast
from towers.models.image_scale import scale_for
from towers.models.patchcore import coreset
from towers.tasks.defect.anomaly import AnomalyDetection

_PIXELS = 384 * 384
_CANDIDATES = 100_000  # Patches to choose from, of which each image offers an equal share.
_MOST_MEMORY = 50_000
_STEEPNESS = 4  # Of the curve from distance to score.


class PatchCore(Model):
    task = AnomalyDetection()
    learns_from_good_only = True

    pretrained: str = RESNET18  # A ResNet's Hugging Face name, or a file.
    resnet: str | None = None  # Its depth and width, such as 18x64. The weights tell.
    memory: int = 3000  # How many patches it remembers.

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        if not 1 <= self.memory <= _MOST_MEMORY:
            raise UserError(f"memory must be from 1 to {_MOST_MEMORY}, not {self.memory}.")
        self.resnet = self._resnet = self.resnet or layout_of(self.pretrained)
        self._offered = 0  # Patches of each image, to choose from. A trained run needs none.

    def stages(self) -> Sequence[Stage]:
        collect = Collect(self._fit, gathers="patches")
        return [Stage("remember", scopes="memory", batch_size=4, collect=collect)]

    def stages_for(self, source: Source, size: tuple[int, int] | None) -> Sequence[Stage]:
        self._offered = max(_CANDIDATES // len(source), 1)
        return self.stages()

    def image_size(self, typical: tuple[int, int]) -> tuple[int, int]:
        return shrunk_size(typical, pixels=_PIXELS, least=32, multiple=8)

    def image_scale(self, sizes: Sizes) -> float | None:
        return scale_for(sizes, _PIXELS)

    def initial_weights(self) -> Mapping[str, np.ndarray]:
        return frozen_weights(self._resnet, self.pretrained)

    def tower(self, batch: Mapping[str, tf.Tensor], context: Context) -> Outputs:
        image = batch["image"]
        # One image at a time, so that no slicing of the batch can round a patch differently:
        # the least difference would send the choice of patches down another path.
        images = tf.split(image, image.shape[0]) if image.shape[0] else [image]
        patches = tf.concat([self._patches(each, context) for each in images], 0)
        height, width, channels = patches.shape[1:]
        rows = tf.reshape(patches, [-1, height * width, channels])
        memory = _remembered("patches", [self.memory, channels], 0, rows.dtype)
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
            for each in frozen_features(self._resnet, image, context)
        )
        coarse = slim.avg_pool2d(enlarge(coarse, 2, fine), 2, stride=1, padding="SAME")
        return tf.concat([fine, coarse], -1)

    def _fit(self, collected: dict[str, Any], weights: dict[str, Any]) -> dict[str, Any]:
        patches, usual = coreset.remember(collected["patches"], self.memory)
        return {"memory/patches": patches, "memory/usual_distance": usual}


def _remembered(name: str, shape: list[int], first: float, dtype: tf.DType) -> tf.Tensor:
    initializer = tf.compat.v1.constant_initializer(first)
    return tf.compat.v1.get_variable(f"memory/{name}", shape, dtype, initializer, trainable=False)
