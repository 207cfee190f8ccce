"""SegDecNet with `--pretrained`: small heads and a memory of good parts, on frozen backbones.

Each head leaves one fold of the parts out. A new picture gets their mean. A training picture gets
the answer of the head that left it out, so the threshold can rest on every defect.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import tensorflow as tf
import tf_slim as slim

from towers import Context, Loss, Outputs, Source, Stage, layers
from towers.data.splits.held_out import NEW_PART, PART
from towers.models import cells
from towers.models.backbones.joined import Backbone, FeatureMap
from towers.models.memory import CELL, STAGES, Memory
from towers.models.segdecnet import stages
from towers.models.segdecnet.designs import NEVER, Batch, FromScratch, without_mirrored_defects
from towers.models.segdecnet.projection import project

if TYPE_CHECKING:
    from towers.models.segdecnet import SegDecNet

_FOLDS, _WIDTH = 4, 32
_MARGIN = 1e-6
_CACHED_PIXELS = 64e6  # A transformer takes over a minute for these on two cores.

Features = Mapping[str, FeatureMap]


class Pretrained(FromScratch):
    peak_cells = 16
    decides_by_features = False  # It would learn the few defects by heart, and rank worse.

    def __init__(self, backbone: Backbone, memory: int) -> None:
        self._backbone, self._memory = backbone, Memory(memory) if memory else None

    def stages(self) -> list[Stage]:
        learning = stages.on_frozen_nets(decision_flips=False)
        return [*learning, *(self._memory.stages(after="dec") if self._memory else ())]

    def fitted(self, given: Sequence[Stage], source: Source, size: tuple[int, int]) -> list[Stage]:
        budget = _CACHED_PIXELS if self._backbone.has_transformer else stages.CACHED_PIXELS
        seg, *others = stages.fitted(given, source, size, budget)
        # One fixed flip would add nothing, and the later stages would compute the features again.
        return [replace(seg, augment=()) if seg.views == 1 else seg, *others]

    def suit(self, source: Source) -> None:
        if self._memory:
            self._memory.suit(source)

    def weights(self) -> Mapping[str, np.ndarray]:
        return self._backbone.weights()

    def keeps_features(self, context: Context) -> bool:
        return True

    def tower(self, model: SegDecNet, batch: Batch, context: Context) -> Outputs:
        frozen, batch = self._backbone.features(batch, context), without_mirrored_defects(batch)
        inside, heads, features = cells.covering(cells.inside_of(batch), CELL), [], []
        for fold, net in enumerate(_projected(frozen, inside, context)):
            with (
                tf.compat.v1.variable_scope(f"segment/fold{fold}"),
                slim.arg_scope([slim.conv2d], normalizer_fn=layers.instance_norm),
            ):
                net = layers.conv2d(net, _WIDTH, 3, normalizer_fn=None, scope="conv1") * inside
                logits = model.mask_head(net, context)
            logits = (logits - NEVER) * tf.cast(inside, logits.dtype) + NEVER
            heads.append(model.judged(batch, net, logits, context, f"fold{fold}"))
            features.append(net)

        outputs = _joined(heads, batch, context)
        mask = outputs.predictions["mask"][..., None]
        outline, loss = model.outlined(batch, tf.concat(features, -1), mask, context)
        seg = outputs.losses["seg"]
        assert isinstance(seg, Loss)
        losses = {**outputs.losses, "seg": Loss(seg.values + loss, seg.weights)}
        predictions = {**outputs.predictions, **outline}
        return Outputs(losses, self._with_memory(predictions, frozen, batch, context))

    def _with_memory(
        self, learnt: dict[str, tf.Tensor], frozen: Features, batch: Batch, context: Context
    ) -> dict[str, tf.Tensor]:
        """The stronger evidence counts."""
        is_filled = context.has_trained("weigh") and not context.training
        if not (self._memory and (is_filled or context.stage.name in STAGES)):
            return learnt
        odds, patches = cells.log_odds(learnt["score"], _MARGIN), self._backbone.patches(frozen)
        unusual, peak, collected = self._memory.evidence(patches, batch, context, odds)
        # Its map is blurred, and would overstate a defect that the heads have found and outlined.
        unusual = (
            tf.sigmoid(unusual) * (1 - tf.reduce_max(learnt["mask"], [1, 2]))[:, None, None, None]
        )
        joined = {
            "score": tf.maximum(learnt["score"], tf.sigmoid(peak)),
            "mask": tf.maximum(learnt["mask"], unusual[..., 0]),
        }
        if (outline := learnt.get("outline")) is not None:
            joined["outline"] = tf.maximum(outline, cells.regrid(unusual, CELL, outline, 2)[..., 0])
        return learnt | joined | collected


def _projected(frozen: Features, inside: tf.Tensor, context: Context) -> list[tf.Tensor]:
    """Each head's first layer, on the grid of `inside`. One product serves all heads."""
    alike, terms = defaultdict[str, list[FeatureMap]](list), []
    for name, each in frozen.items():
        alike[f"segment/{name.partition('/')[0]}/{each.stride}"].append(each)
    for scope, maps in alike.items():
        values = tf.concat([each.values for each in maps], -1)
        net = project(values, maps[0].inside, _FOLDS * _WIDTH, context, scope)
        terms.append(cells.regrid(net, maps[0].stride, inside, CELL))
    return list(tf.split(tf.nn.relu(tf.add_n(terms)) * inside, _FOLDS, -1))


def _joined(heads: Sequence[Outputs], batch: Batch, context: Context) -> Outputs:
    mask = heads[0].predictions["mask"]
    part = batch[PART] if PART in batch else tf.fill(tf.shape(mask)[:1], np.int64(NEW_PART))
    left_out = tf.one_hot(part % _FOLDS, _FOLDS, dtype=mask.dtype)
    left_out *= tf.cast(tf.not_equal(part, NEW_PART), mask.dtype)[:, None]
    judging = left_out + (1 - tf.reduce_sum(left_out, 1, keepdims=True)) / _FOLDS
    learning = (1 - left_out) / tf.reduce_sum(1 - left_out, 1, keepdims=True)

    def mean(values: list[tf.Tensor], shares: tf.Tensor) -> tf.Tensor:
        shape = [-1] + [1] * (values[0].shape.rank - 1)
        pairs = zip(values, tf.unstack(shares, _FOLDS, 1), strict=True)
        return tf.add_n(
            [each * tf.cast(tf.reshape(share, shape), each.dtype) for each, share in pairs]
        )

    def prediction(name: str) -> tf.Tensor:
        values = [head.predictions[name] for head in heads]
        if name == "kinds":
            return mean(values, judging)
        return tf.sigmoid(mean([cells.log_odds(each, _MARGIN) for each in values], judging))

    def loss(name: str) -> Loss:
        terms = [x if isinstance(x := head.losses[name], Loss) else Loss(x) for head in heads]
        values = [tf.reduce_mean(x.values, list(range(1, x.values.shape.rank))) for x in terms]
        return Loss(mean(values, learning if context.training else judging), terms[0].weights)

    return Outputs(
        {name: loss(name) for name in heads[0].losses},
        {name: prediction(name) for name in heads[0].predictions},
    )
