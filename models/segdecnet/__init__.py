"""SegDecNet, the two-stage surface-defect detector.

The network follows Tabernik, Šela, Skvarč and Skočaj (Journal of Intelligent Manufacturing,
2019), and the stage `mixed` follows Božič, Tabernik and Skočaj (Computers in Industry, 2021).
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar

import numpy as np
import tensorflow as tf
import tf_slim as slim

from towers import Context, Loss, Model, Outputs, Source, Stage, UserError, layers
from towers.data.scan.sizes import Sizes
from towers.data.source import IGNORE_INDEX
from towers.models import cells
from towers.models.backbones.joined import Backbone
from towers.models.backbones.light import evenly_lit
from towers.models.common import CHANNELS, WIDTH, upcast
from towers.models.image_scale import scale_for, usual_size
from towers.models.memory.alone import MemoryAlone
from towers.models.segdecnet import losses
from towers.models.segdecnet.designs import Batch, FromScratch
from towers.models.segdecnet.kinds import kinds_of
from towers.models.segdecnet.on_resnet import OnResNet
from towers.models.segdecnet.outline import outline_of
from towers.models.segdecnet.pretrained import Pretrained
from towers.tasks.defect.anomaly import AnomalyDetection
from towers.tasks.defect.detection import DefectDetection

_GROUPS = ((2, 1), (3, 2), (4, 2))  # 5x5 convolutions, and their width in multiples of `width`.
_MASK_PRIOR = -4.0  # Few pixels are defects; starting there saves the first hundreds of steps.
_EPSILON = 1e-4  # Keeps the log-odds of a saturated mask finite.


class SegDecNet(Model):
    """A subclass may replace either half, the mask's head, or either loss."""

    task = "defect"
    same_bits = True
    spare_losses = ("seg", "dec")
    demo: ClassVar[Mapping[str, Any]] = {
        "image_size": (128, 64),
        "stage": {
            "seg": {"train_steps": 60, "window": None},
            "dec": {"train_steps": 200, "views": 1},
            "joint": {"train_steps": 120},
            "mixed": {"train_steps": 120},
        },
    }

    width: Annotated[int, WIDTH] = 32
    features: Annotated[int, CHANNELS] = 1024
    decision_weight: Annotated[float, {"least": 0}] = 1.0  # δ, in the stage `mixed`.
    # With more, masks hold each defect's kind, and each kind has a logit.
    defect_kinds: int = 1
    # The background cells that an image's loss counts; 0 is all, as papers do.
    hard_cells: Annotated[int, {"least": 0}] = 10
    outlines: bool = True  # Whether to learn the sharp map "outline" beside the mask.
    pretrained: str | None = None  # Hugging Face names or safetensors files, between commas.
    backbones: tuple[str, ...] | None = None  # Their layouts, which the weights tell.
    # In their place, the layout in a run of version 3 or 4. With "", a subclass loads its own.
    resnet: str | None = None
    memory: Annotated[int, {"least": 0}] = 4000  # With `pretrained`: good patches to remember.

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        if not 1 <= self.defect_kinds < IGNORE_INDEX:
            raise UserError(f"defect_kinds must be from 1 to 254, not {self.defect_kinds}.")
        if self.defect_kinds > 1 and self.task == "defect":
            vars(self)["task"] = DefectDetection(self.defect_kinds)
        self._design, self._nets = FromScratch(), None
        self._alone: MemoryAlone | None = None
        self._learning_task: Any = self.task
        if self.pretrained and self.resnet:
            self._design = OnResNet(self.resnet, self.pretrained)
        elif self.pretrained and self.resnet is None:
            self._nets = Backbone(self.pretrained, self.backbones)
            self.pretrained, self.backbones = self._nets.pretrained, self._nets.layouts
            self._design = Pretrained(self._nets, self.memory)
            vars(self)["holds_out"] = True

    def survey(self, source: Source) -> dict[str, Any]:
        return {"has_defects": bool(source.labels.any())} if self._nets else {}

    def settle(self, surveyed: Mapping[str, Any]) -> None:
        """Without a defect to learn from, the memory is all of the model."""
        if not self._nets:
            return
        self._alone, task = None, self._learning_task
        remembers = any(stage.name == "remember" for stage in self.stages())
        if remembers and not surveyed.get("has_defects", True):
            self._alone = MemoryAlone(self._nets, self.memory)
            task = AnomalyDetection() if type(self).task == "defect" else task
        good_only = remembers and not surveyed.get("has_defects", False)
        # A backbone that is fine-tuned has seen every part, so none is held out from it.
        is_tuned = any(stage.tunes(scope) for stage in self.stages() for scope in self._nets.scopes)
        vars(self).update(task=task, learns_from_good_only=good_only)
        vars(self).update(holds_out=not is_tuned, numbers_parts=is_tuned)

    def stages(self) -> Sequence[Stage]:
        return (self._alone or self._design).stages()

    def stages_for(self, source: Source, size: tuple[int, int] | None) -> Sequence[Stage]:
        """Stages that a subclass has changed stay as they are."""
        (self._alone or self._design).suit(source)
        given = self.stages()
        is_usual = given == self._design.stages()
        return self._design.fitted(given, source, size) if size and is_usual else given

    def image_size(self, typical: tuple[int, int]) -> tuple[int, int]:
        return usual_size(typical)

    def image_scale(self, sizes: Sizes) -> float | None:
        """Another size, which a subclass has chosen, goes first."""
        is_usual = self.image_size(sizes.typical) == usual_size(sizes.typical)
        return scale_for(sizes) if is_usual else None

    def initial_weights(self) -> Mapping[str, np.ndarray]:
        return self._design.weights()

    def tower(self, batch: Batch, context: Context) -> Outputs:
        if self._alone:
            return self._alone.tower(batch, context)
        return self._design.tower(self, batch, context)

    def judged(
        self,
        batch: Batch,
        features: tf.Tensor,
        mask_logits: tf.Tensor,
        context: Context,
        fold: str = "",
    ) -> Outputs:
        """Decides from a mask, and gives the losses. One head among several names its `fold`."""
        recipe = losses.of_stage(context, self.hard_cells, self.decision_weight)
        with slim.arg_scope([slim.conv2d], normalizer_fn=layers.instance_norm):
            pooled_mask = tf.cast(cells.max_pool(self._any_kind(mask_logits)), features.dtype)
            pooled = tf.concat([cells.max_pool(features), pooled_mask], -1)
            if not self._design.keeps_features(context):
                # All that the decision needs, and a quarter of the features' size.
                pooled, mask_logits = context.reusable(pooled), context.reusable(mask_logits)
            mask = self._any_kind(mask_logits)
            with tf.compat.v1.variable_scope(f"decision/{fold}".rstrip("/")):
                logits = upcast(self.decision_head(recipe.seen(pooled), recipe.seen(mask), context))

        target = self.mask_target(batch, mask_logits)
        seg = recipe.mask(self.mask_loss(mask_logits, target, context), mask_logits, target, batch)
        details, loss = ({}, 0.0) if fold else self.outlined(batch, features, mask, context)
        if context.num_kinds > 1:
            with tf.compat.v1.variable_scope(f"segment/kinds/{fold}".rstrip("/")):
                details["kinds"], kind_loss = kinds_of(features, mask, batch, context)
            loss += kind_loss
        loss = tf.reshape(tf.cast(loss, mask.dtype), [-1] + [1] * (seg.values.shape.rank - 1))
        dec = self.decision_loss(logits, tf.maximum(batch["label"], 0), context)
        weighed = recipe.weighed(seg.values + loss, dec)
        whole, dec = (losses.of_labelled(each, batch) for each in weighed)

        score, has_trained = tf.nn.softmax(logits)[:, 1], context.has_trained("decision")
        if not (context.stage.name != "seg" if has_trained is None else has_trained):
            score = tf.reduce_max(mask, [1, 2, 3])
            context.notice("Until the stage dec is trained, the score is the mask's maximum.")
        if self.defect_kinds > 1:
            details["kind_masks"] = tf.sigmoid(mask_logits)
        return Outputs(
            losses={"seg": Loss(whole, seg.weights), "dec": dec},
            predictions={"score": score, "mask": mask[..., 0], **details},
        )

    def outlined(
        self, batch: Batch, features: tf.Tensor, mask: tf.Tensor, context: Context
    ) -> tuple[dict[str, tf.Tensor], tf.Tensor]:
        """The prediction "outline" if the model has one, and its loss a sample."""
        if not self.outlines:
            return {}, tf.zeros_like(mask[:, 0, 0, 0])
        image, truth = evenly_lit(batch["image"]), tf.cast(batch["mask"][..., None], tf.float32)
        with tf.compat.v1.variable_scope("segment/outline"):
            known = 1 - losses.ignored(batch)
            outline, loss = outline_of(image, features, mask, truth, known, context)
        return {"outline": outline}, loss

    def mask_target(self, batch: Batch, like: tf.Tensor) -> tf.Tensor:
        """[samples, height, width, kinds] of 0 and 1, with the size and type of `like`."""
        if self.defect_kinds == 1:
            return cells.shrink_like(tf.cast(batch["mask"], tf.float32)[..., None], like)
        kinds = tf.one_hot(tf.cast(batch["kind_mask"], tf.int32) - 1, self.defect_kinds)
        return cells.shrink_like(kinds, like)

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
            net = cells.max_pool(net)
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
        return upcast(logits)

    def decision_head(self, pooled: tf.Tensor, mask: tf.Tensor, context: Context) -> tf.Tensor:
        """Two logits, good and defective. `pooled` is features and mask, max-pooled once."""
        summary = _summary(pooled, mask, context) if self._design.decides_by_features else []
        # In log-odds, so that a peak of 0.999 still stands well above one of 0.98.
        count = self._design.peak_cells if self.hard_cells else 1
        summary.append(cells.peak_of(cells.log_odds(mask, _EPSILON), count)[:, None])
        return slim.fully_connected(
            tf.concat(summary, -1),
            2,
            activation_fn=None,
            weights_initializer=_trust_the_mask,
            scope="fully_connected",
        )


def _summary(net: tf.Tensor, mask: tf.Tensor, context: Context) -> list[tf.Tensor]:
    for number, channels in enumerate((8, 16, 32), 1):
        net = cells.max_pool(net) if number > 1 else net
        # Normalised, a single pixel would be a constant.
        norm = {"normalizer_fn": None} if net.shape[1:3] == (1, 1) else {}
        net = layers.conv2d(net, channels, 5, scope=f"conv{number}", **norm)
    pooled = tf.concat([pool(upcast(net), [1, 2]) for pool in (tf.reduce_mean, tf.reduce_max)], -1)
    # Dropout, or the head learns the few training defects by heart and overrules the mask.
    return [layers.dropout(pooled, context, 0.5), tf.reduce_mean(mask, [1, 2])]


def _trust_the_mask(shape: Sequence[int], dtype: tf.DType, **_: Any) -> tf.Tensor:
    """Start by scoring with the last input, the mask's peak, and learn corrections to that.

    From a random start, a few dozen defects train a head that is worse than the mask alone.
    """
    trust = tf.scatter_nd([[shape[0] - 1, 1]], [1.0], shape)
    return tf.cast(trust + tf.random.normal(shape, stddev=0.01), dtype)
