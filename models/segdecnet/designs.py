"""What a way of building SegDecNet provides, and the plainest: a net of its own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import tensorflow as tf
import tf_slim as slim

from towers import Context, Outputs, Source, Stage, layers
from towers.data.geometry.roles import CLASS_MASKS
from towers.models.segdecnet import stages

if TYPE_CHECKING:
    from towers.models.segdecnet import SegDecNet

Batch = Mapping[str, tf.Tensor]

NEVER = -16.0  # The logit of a cell that lies beyond the image.


class FromScratch:
    peak_cells = 64  # Of the mask, whose mean the decision starts from.
    decides_by_features = True  # Otherwise by that mean alone.

    def stages(self) -> list[Stage]:
        return stages.from_scratch()

    def fitted(self, given: Sequence[Stage], source: Source, size: tuple[int, int]) -> list[Stage]:
        return stages.shortened(stages.fitted(given, source, size), source)

    def suit(self, source: Source) -> None:
        """Takes the training samples, whatever the stages are."""

    def weights(self) -> Mapping[str, np.ndarray]:
        return {}

    def keeps_features(self, context: Context) -> bool:
        """Tells whether this step may cache frozen features, and so nothing that follows them."""
        return False

    def tower(self, model: SegDecNet, batch: Batch, context: Context) -> Outputs:
        with slim.arg_scope([slim.conv2d], normalizer_fn=layers.instance_norm):
            batch, features, mask_logits = self.segment(model, batch, context)
        return model.judged(batch, features, mask_logits, context)

    def segment(
        self, model: SegDecNet, batch: Batch, context: Context
    ) -> tuple[Batch, tf.Tensor, tf.Tensor]:
        """Returns the batch with the targets that suit it, the features, and the mask's logits."""
        with tf.compat.v1.variable_scope("segment"):
            features = model.backbone(batch["image"], context)
            return batch, features, model.mask_head(features, context)


def without_mirrored_defects(batch: Batch) -> Batch:
    """For a net that does not see the mirror images which fill the input."""
    if "padding" not in batch:
        return batch
    inside, names = 1 - batch["padding"], set(CLASS_MASKS) & set(batch)
    return {**batch, **{n: batch[n] * tf.cast(inside, batch[n].dtype) for n in sorted(names)}}
