"""SegDecNet, the two-stage surface-defect detector.

The network follows Tabernik, Šela, Skvarč and Skočaj (Journal of Intelligent Manufacturing,
2019), and the stage `mixed` follows Božič, Tabernik and Skočaj (Computers in Industry, 2021).
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import tensorflow as tf
import tf_slim as slim

from towers import Context, Loss, Model, Outputs, Stage, UserError, layers
from towers.data.source import IGNORE_INDEX
from towers.models.common import shrunk_size, widen
from towers.tasks.defect import DefectDetection

_GROUPS = ((2, 1), (3, 2), (4, 2))  # 5x5 convolutions, and their width in multiples of `width`.
_MASK_PRIOR = -4.0  # Few pixels are defects; starting there saves the first hundreds of steps.
_EPSILON = 1e-4  # Keeps the log-odds of a saturated mask finite.
_DEEPEST_DEFECT = 8  # In mask cells; distances to the edge are capped here.


class SegDecNet(Model):
    """A subclass may replace either half, the mask's head, or either loss."""

    task = "defect"
    demo: ClassVar[Mapping[str, Any]] = {
        "image_size": (128, 64),
        "stage": {
            "seg": {"train_steps": 60, "window": None, "mask_dilation": 1},
            "dec": {"train_steps": 200, "views": 1},
            "joint": {"train_steps": 120},
            "mixed": {"train_steps": 120},
        },
    }

    width: int = 32
    features: int = 1024
    decision_weight: float = 1.0  # δ, in the stage `mixed`.
    defect_kinds: int = 1  # With more, masks hold each defect's kind, and each kind has a logit.

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        if not 1 <= self.defect_kinds < IGNORE_INDEX:
            raise UserError(f"defect_kinds must be from 1 to 254, not {self.defect_kinds}.")
        if self.defect_kinds > 1 and self.task == "defect":
            vars(self)["task"] = DefectDetection(self.defect_kinds)

    def stages(self) -> Sequence[Stage]:
        common: dict[str, Any] = {
            "batch_size": 4,
            "balance": True,
            "augment": ("flip", "flip_vertical", "scale", "contrast"),
            "mask_dilation": 2,
        }
        # For the stages that learn masks from scratch. `dec` has too few views to spend on it.
        turned: dict[str, Any] = common | {"augment": (*common["augment"], "rotate")}
        return [
            Stage("seg", "seg", "segment", train_steps=900, window=(256, 256), **turned),
            Stage("dec", "dec", "decision", "seg", train_steps=600, views=2, **common),
            Stage("joint", ("seg", "dec"), optional=True, train_steps=600, **common),
            Stage("mixed", ("seg", "dec"), optional=True, train_steps=600, **turned),
        ]

    def image_size(self, typical: tuple[int, int]) -> tuple[int, int]:
        size = shrunk_size(typical, pixels=640 * 256, least=32, multiple=32)
        return size if max(size) > 64 else (96, 96)

    def tower(self, batch: Mapping[str, tf.Tensor], context: Context) -> Outputs:
        image, mixed = batch["image"], context.stage.name == "mixed"
        if max(image.shape[1:3]) <= 64:
            raise UserError(
                f"SegDecNet cannot take {image.shape[1]}x{image.shape[2]} images: decision/conv3 "
                "would normalise a single pixel. Use an --image_size with a side above 64."
            )
        with slim.arg_scope([slim.conv2d], normalizer_fn=layers.instance_norm):
            with tf.compat.v1.variable_scope("segment"):
                features = self.backbone(image, context)
                mask_logits = self.mask_head(features, context)
            pooled_mask = tf.cast(_pool(self._any_kind(mask_logits)), features.dtype)
            pooled = tf.concat([_pool(features), pooled_mask], -1)
            # All that the decision needs, and a quarter of the features' size.
            pooled, mask_logits = context.reusable(pooled), context.reusable(mask_logits)
            mask = self._any_kind(mask_logits)
            seen = tf.stop_gradient if mixed else tf.identity
            with tf.compat.v1.variable_scope("decision"):
                logits = widen(self.decision_head(seen(pooled), seen(mask), context))

        target = self.mask_target(batch, mask_logits)
        seg = self.mask_loss(mask_logits, target, context)
        dec = self.decision_loss(logits, batch["label"], context)
        if mixed and context.training:
            progress = tf.cast(context.progress, dec.dtype)
            seg *= (1 - progress) * (_centre_weights(target) if seg.shape.rank == 4 else 1)
            dec *= progress * self.decision_weight

        score, has_trained = tf.nn.softmax(logits)[:, 1], context.has_trained("decision")
        if not (context.stage.name != "seg" if has_trained is None else has_trained):
            score = tf.reduce_max(mask, [1, 2, 3])
            context.notice("Until the stage dec is trained, the score is the mask's maximum.")
        kinds = {"kind_masks": tf.sigmoid(mask_logits)} if self.defect_kinds > 1 else {}
        return Outputs(
            losses={"seg": Loss(seg, batch["has_mask"]), "dec": dec},
            predictions={"score": score, "mask": mask[..., 0], **kinds},
        )

    def mask_target(self, batch: Mapping[str, tf.Tensor], like: tf.Tensor) -> tf.Tensor:
        """[samples, height, width, kinds] of 0 and 1, with the size and type of `like`."""
        if self.defect_kinds == 1:
            return _shrink_like(tf.cast(batch["mask"], tf.float32)[..., None], like)
        kinds = tf.one_hot(tf.cast(batch["kind_mask"], tf.int32) - 1, self.defect_kinds)
        return _shrink_like(kinds, like)

    def mask_loss(self, logits: tf.Tensor, target: tf.Tensor, context: Context) -> tf.Tensor:
        """One value a cell, or one a sample. Defects without a mask are left out afterwards."""
        return tf.nn.sigmoid_cross_entropy_with_logits(target, logits)

    def decision_loss(self, logits: tf.Tensor, label: tf.Tensor, context: Context) -> tf.Tensor:
        """One value a sample."""
        return tf.nn.sparse_softmax_cross_entropy_with_logits(label, logits)

    def _any_kind(self, mask_logits: tf.Tensor) -> tf.Tensor:
        if self.defect_kinds > 1:
            mask_logits = tf.reduce_max(mask_logits, -1, keepdims=True)
        return tf.sigmoid(mask_logits)

    def backbone(self, image: tf.Tensor, context: Context) -> tf.Tensor:
        """Features at an eighth of the image's size."""
        net, number = image, 0
        for convolutions, widening in _GROUPS:
            for _ in range(convolutions):
                number += 1
                net = layers.conv2d(net, self.width * widening, 5, scope=f"conv{number}")
            net = _pool(net)
        return layers.conv2d(net, self.features, 15, scope="conv10")

    def mask_head(self, features: tf.Tensor, context: Context) -> tf.Tensor:
        """A logit a cell and kind. A normaliser here would force a defect into every image."""
        logits = layers.conv2d(
            features,
            self.defect_kinds,
            1,
            activation_fn=None,
            normalizer_fn=None,
            biases_initializer=tf.compat.v1.constant_initializer(_MASK_PRIOR),
            scope="conv11",
        )
        return widen(logits)

    def decision_head(self, pooled: tf.Tensor, mask: tf.Tensor, context: Context) -> tf.Tensor:
        """Two logits, good and defective. `pooled` is features and mask, max-pooled once."""
        net = layers.conv2d(pooled, 8, 5, scope="conv1")
        net = layers.conv2d(_pool(net), 16, 5, scope="conv2")
        net = widen(layers.conv2d(_pool(net), 32, 5, scope="conv3"))
        pools = (tf.reduce_mean, tf.reduce_max)
        # Dropout, or the head learns the few training defects by heart and overrules the mask.
        summary = [layers.dropout(tf.concat([p(net, [1, 2]) for p in pools], -1), context, 0.5)]
        mean, peak = (pool(mask, [1, 2]) for pool in pools)
        # In log-odds, so that a peak of 0.999 still stands well above one of 0.98.
        summary += [mean, tf.math.log((peak + _EPSILON) / (1 - peak + _EPSILON))]
        return slim.fully_connected(
            tf.concat(summary, -1),
            2,
            activation_fn=None,
            weights_initializer=_trust_the_mask,
            scope="fully_connected",
        )


def _trust_the_mask(shape: Sequence[int], dtype: tf.DType, **_: Any) -> tf.Tensor:
    """Start by scoring with the last input, the mask's maximum, and learn corrections to that.

    From a random start, a few dozen defects train a head that is worse than the mask alone.
    """
    trust = tf.scatter_nd([[shape[0] - 1, 1]], [1.0], shape)
    return tf.cast(trust + tf.random.normal(shape, stddev=0.01), dtype)


def _pool(net: tf.Tensor) -> tf.Tensor:
    return slim.max_pool2d(net, 2, padding="SAME")


def _shrink_like(target: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    """A cell is a defect if any of its pixels is. Pooling like the backbone keeps them aligned."""
    while target.shape[1] > logits.shape[1] or target.shape[2] > logits.shape[2]:
        target = _pool(target)
    if target.shape[1:3] != logits.shape[1:3]:
        target = tf.image.resize(target, logits.shape[1:3], "nearest")
    return tf.cast(target, logits.dtype)


def _centre_weights(target: tf.Tensor) -> tf.Tensor:
    """(D / max D)² inside the mask, D the distance to its edge, where labels are least sure."""
    distance = inner = target
    for _ in range(_DEEPEST_DEFECT - 1):
        inner = -slim.max_pool2d(-inner, 3, stride=1, padding="SAME")
        distance += inner
    deepest = tf.reduce_max(distance, [1, 2, 3], keepdims=True)
    return 1 - target + tf.math.divide_no_nan(distance, deepest) ** 2
