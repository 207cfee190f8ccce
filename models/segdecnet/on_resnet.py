"""The SegDecNet of runs whose settings have the option `resnet`: one head on one frozen ResNet."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import tensorflow as tf
import tf_slim as slim

from towers import Context, Source, Stage, layers
from towers.models.backbones.light import as_a_photograph
from towers.models.backbones.resnet_trunk import trunk_features, trunk_weights
from towers.models.cells import enlarge, shrink_like
from towers.models.resnet import Clear
from towers.models.segdecnet import stages
from towers.models.segdecnet.designs import NEVER, Batch, FromScratch, without_mirrored_defects
from towers.models.segdecnet.projection import project

if TYPE_CHECKING:
    from towers.models.segdecnet import SegDecNet

_WIDTH = 64


@dataclass(frozen=True)
class OnResNet(FromScratch):
    layout: str
    pretrained: str
    peak_cells = 16

    def stages(self) -> list[Stage]:
        return stages.on_frozen_nets(decision_flips=True)

    def fitted(self, given: Sequence[Stage], source: Source, size: tuple[int, int]) -> list[Stage]:
        return stages.fitted(given, source, size)

    def weights(self) -> Mapping[str, np.ndarray]:
        return trunk_weights(self.layout, self.pretrained)

    def keeps_features(self, context: Context) -> bool:
        return context.trains("segment")

    def segment(
        self, model: SegDecNet, batch: Batch, context: Context
    ) -> tuple[Batch, tf.Tensor, tf.Tensor]:
        clear = clearing(batch["padding"]) if "padding" in batch else tf.identity
        frozen = trunk_features(self.layout, as_a_photograph(batch["image"]), context, clear)
        if self.keeps_features(context):
            frozen = list(map(context.reusable, frozen))
        with tf.compat.v1.variable_scope("segment"):
            features = _adapt(frozen, context, clear)
            logits = clear(model.mask_head(features, context) - NEVER) + NEVER
        return without_mirrored_defects(batch), features, logits


def clearing(padding: tf.Tensor) -> Clear:
    """Sets a map of any grid to 0 on the padding, so a small image is seen as if it stood alone.

    Its edge then looks as the input's own edge does. Mirrored, a chipped edge would look whole.
    """
    inside, grids = 1 - tf.cast(padding[..., None], tf.float32), {}

    def clear(net: tf.Tensor) -> tf.Tensor:
        if (grid := tuple(net.shape[1:3])) not in grids:
            grids[grid] = shrink_like(inside, net)
        return net * tf.cast(grids[grid], net.dtype)

    return clear


def _adapt(frozen: list[tf.Tensor], context: Context, clear: Clear) -> tf.Tensor:
    """Features on the finer grid of the ResNet's two."""
    fine, coarse = (
        project(each, clear(tf.ones_like(each[..., :1])), _WIDTH, context, scope)
        for each, scope in zip(frozen, ("fine", "coarse"), strict=True)
    )
    net = fine + enlarge(coarse, 2, fine)
    with slim.arg_scope([slim.conv2d], normalizer_fn=None):
        net = clear(layers.conv2d(clear(tf.nn.relu(net)), _WIDTH, 3, scope="conv1"))
        # A wide view tells a large, faint defect from a part that looks so all over.
        around = layers.conv2d(slim.avg_pool2d(net, 4, 4, "SAME"), _WIDTH, 3, scope="around")
        return clear(layers.conv2d(net + enlarge(around, 4, net), _WIDTH, 1, scope="conv2"))
