"""The two ways from an image to SegDecNet's features: a net of its own, or a frozen ResNet."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import tensorflow as tf

from towers import Context, Stage
from towers.data.geometry.roles import CLASS_MASKS
from towers.models.backbones.frozen_resnet import frozen_features, frozen_weights
from towers.models.segdecnet import stages
from towers.models.segdecnet.on_resnet import adapt, clearing, evenly_lit

if TYPE_CHECKING:
    from towers.models.segdecnet import SegDecNet

Batch = Mapping[str, tf.Tensor]

_NEVER = -16.0  # The logit of a cell that lies beyond the image.


class FromScratch:
    peak_cells = 64  # Of the mask, whose mean the decision starts from.

    def stages(self) -> list[Stage]:
        return stages.from_scratch()

    def weights(self) -> Mapping[str, np.ndarray]:
        return {}

    def keeps_features(self, context: Context) -> bool:
        """Tells whether this step may cache frozen features, and so nothing that follows them."""
        return False

    def segment(
        self, model: SegDecNet, batch: Batch, context: Context
    ) -> tuple[Batch, tf.Tensor, tf.Tensor]:
        """Returns the batch with the targets that suit it, the features, and the mask's logits."""
        with tf.compat.v1.variable_scope("segment"):
            features = model.backbone(batch["image"], context)
            return batch, features, model.mask_head(features, context)


@dataclass(frozen=True)
class OnResNet(FromScratch):
    layout: str
    pretrained: str
    peak_cells = 16

    def stages(self) -> list[Stage]:
        return stages.on_resnet()

    def weights(self) -> Mapping[str, np.ndarray]:
        return frozen_weights(self.layout, self.pretrained)

    def keeps_features(self, context: Context) -> bool:
        return context.trains("segment")

    def segment(
        self, model: SegDecNet, batch: Batch, context: Context
    ) -> tuple[Batch, tf.Tensor, tf.Tensor]:
        clear = tf.identity
        if "padding" in batch:  # It does not see the mirror images of defects.
            inside, clear = 1 - batch["padding"], clearing(batch["padding"])
            masks = {
                n: batch[n] * tf.cast(inside, batch[n].dtype) for n in CLASS_MASKS if n in batch
            }
            batch = {**batch, **masks}
        lit = 0.45 + 0.225 * evenly_lit(batch["image"])  # The mean and deviation of a photograph.
        frozen = frozen_features(self.layout, lit, context, clear)
        if self.keeps_features(context):
            frozen = list(map(context.reusable, frozen))
        with tf.compat.v1.variable_scope("segment"):
            features = adapt(frozen, context, clear)
            return batch, features, clear(model.mask_head(features, context) - _NEVER) + _NEVER
