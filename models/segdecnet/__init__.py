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
from towers.data.geometry.roles import CLASS_MASKS
from towers.data.scan.sizes import Sizes
from towers.data.source import IGNORE_INDEX
from towers.models import cells
from towers.models.backbones.frozen_resnet import frozen_features, frozen_weights, layout_of
from towers.models.common import CHANNELS, WIDTH, shrunk_size, upcast
from towers.models.image_scale import scale_for
from towers.models.segdecnet import stages
from towers.models.segdecnet.kinds import kinds_of
from towers.models.segdecnet.outline import outline_of
from towers.models.segdecnet.pretrained_features import adapt, clearing, evenly_lit
from towers.tasks.defect.detection import DefectDetection

_GROUPS = ((2, 1), (3, 2), (4, 2))  # 5x5 convolutions, and their width in multiples of `width`.
_MASK_PRIOR = -4.0  # Few pixels are defects; starting there saves the first hundreds of steps.
_EPSILON = 1e-4  # Keeps the log-odds of a saturated mask finite.
_PIXELS = 640 * 256
_PEAK_CELLS, _PEAK_CELLS_ON_RESNET = 64, 16
_NEVER = -16.0  # The logit of a cell that lies beyond the image.

Batch = Mapping[str, tf.Tensor]


class SegDecNet(Model):
    """A subclass may replace either half, the mask's head, or either loss."""

    task = "defect"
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
    pretrained: str | None = None  # A ResNet's Hugging Face name, or a safetensors file.
    resnet: str | None = None  # Its depth and width, such as 18x64. The weights tell.

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        if not 1 <= self.defect_kinds < IGNORE_INDEX:
            raise UserError(f"defect_kinds must be from 1 to 254, not {self.defect_kinds}.")
        if self.defect_kinds > 1 and self.task == "defect":
            vars(self)["task"] = DefectDetection(self.defect_kinds)
        self._resnet = self._frozen_resnet()

    def _frozen_resnet(self) -> str | None:
        """Its layout. A subclass that declares `pretrained` to load weights itself gets none."""
        cls = type(self)
        has_own = self._overrides("backbone") or self._overrides("initial_weights")
        below = cls.__mro__[: cls.__mro__.index(SegDecNet)]
        if not self.pretrained or (has_own and any("pretrained" in vars(c) for c in below)):
            return None
        if self._overrides("backbone"):
            raise UserError(
                f"--pretrained takes the place of the backbone, but {cls.__name__} has its own. "
                "Leave out one of the two."
            )
        self.resnet = self.resnet or layout_of(self.pretrained)
        return self.resnet

    def _overrides(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(SegDecNet, method)

    def stages(self) -> Sequence[Stage]:
        return stages.on_resnet() if self._resnet else stages.from_scratch()

    def stages_for(self, source: Source, size: tuple[int, int] | None) -> Sequence[Stage]:
        if self._overrides("stages") or not size:
            return self.stages()
        return stages.fitted(self.stages(), source, size)

    def image_size(self, typical: tuple[int, int]) -> tuple[int, int]:
        size = shrunk_size(typical, pixels=_PIXELS, least=32, multiple=32)
        return size if max(size) > 64 else (96, 96)

    def image_scale(self, sizes: Sizes) -> float | None:
        return None if self._overrides("image_size") else scale_for(sizes, _PIXELS)

    def initial_weights(self) -> Mapping[str, np.ndarray]:
        return frozen_weights(self._resnet, str(self.pretrained)) if self._resnet else {}

    def tower(self, batch: Batch, context: Context) -> Outputs:
        image, mixed = batch["image"], context.stage.name == "mixed"
        if max(image.shape[1:3]) <= 64:
            raise UserError(
                f"SegDecNet cannot take {image.shape[1]}x{image.shape[2]} images: decision/conv3 "
                "would normalise a single pixel. Use an --image_size with a side above 64."
            )
        learns_on_resnet = self._resnet and context.trains("segment")
        clear = tf.identity
        if self._resnet:
            if "padding" in batch:
                batch, clear = _without_padding(batch), clearing(batch["padding"])
            lit = 0.45 + 0.225 * evenly_lit(image)  # The mean and deviation of a photograph.
            frozen = frozen_features(self._resnet, lit, context, clear)
            frozen = [context.reusable(each) if learns_on_resnet else each for each in frozen]
        with slim.arg_scope([slim.conv2d], normalizer_fn=layers.instance_norm):
            with tf.compat.v1.variable_scope("segment"):
                if self._resnet:
                    features = adapt(frozen, context, clear)
                    mask_logits = clear(self.mask_head(features, context) - _NEVER) + _NEVER
                else:
                    features = self.backbone(image, context)
                    mask_logits = self.mask_head(features, context)
            pooled_mask = tf.cast(cells.max_pool(self._any_kind(mask_logits)), features.dtype)
            pooled = tf.concat([cells.max_pool(features), pooled_mask], -1)
            if not learns_on_resnet:
                # All that the decision needs, and a quarter of the features' size.
                pooled, mask_logits = context.reusable(pooled), context.reusable(mask_logits)
            mask = self._any_kind(mask_logits)
            seen = tf.stop_gradient if mixed else tf.identity
            with tf.compat.v1.variable_scope("decision"):
                logits = upcast(self.decision_head(seen(pooled), seen(mask), context))

        seg, weights = self._seg_loss(batch, mask_logits, context)
        details, detail_loss = self._details(batch, features, mask, context)
        seg += tf.reshape(detail_loss, [-1] + [1] * (seg.shape.rank - 1))
        dec = self.decision_loss(logits, batch["label"], context)
        if mixed and context.training:
            progress = tf.cast(context.progress, dec.dtype)
            seg *= 1 - progress
            dec *= progress * self.decision_weight

        score, has_trained = tf.nn.softmax(logits)[:, 1], context.has_trained("decision")
        if not (context.stage.name != "seg" if has_trained is None else has_trained):
            score = tf.reduce_max(mask, [1, 2, 3])
            context.notice("Until the stage dec is trained, the score is the mask's maximum.")
        if self.defect_kinds > 1:
            details["kind_masks"] = tf.sigmoid(mask_logits)
        return Outputs(
            losses={"seg": Loss(seg, weights), "dec": dec},
            predictions={"score": score, "mask": mask[..., 0], **details},
        )

    def _seg_loss(
        self, batch: Batch, logits: tf.Tensor, context: Context
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """The mask's loss, and each sample's weight in it."""
        target, has_mask = self.mask_target(batch, logits), batch["has_mask"]
        losses = self.mask_loss(logits, target, context)
        if losses.shape.rank != 4:
            return losses, has_mask
        known = tf.ones_like(target)
        if "ignored" in batch:
            known -= cells.shrink_like(_ignored(batch), logits) * (1 - target)
        if context.stage.name == "mixed":
            return losses * known * (
                cells.centre_weights(target) if context.training else 1
            ), has_mask
        if self._is_plain(context):
            return losses * known, has_mask
        hardest = cells.hardest_cells(losses, target, known, self.hard_cells)
        if context.training and context.stage.window:  # It may have missed an unmasked defect.
            return hardest, has_mask
        return tf.where(has_mask > 0, hardest, cells.multiple_instance_loss(logits)), tf.ones_like(
            has_mask
        )

    def _is_plain(self, context: Context) -> bool:
        """Whether all cells count alike in the loss, and the highest alone in the score."""
        return _is_old(context) or not self.hard_cells

    def _details(
        self, batch: Batch, features: tf.Tensor, mask: tf.Tensor, context: Context
    ) -> tuple[dict[str, tf.Tensor], tf.Tensor]:
        """The predictions that describe a defect once it is found, and their loss a sample."""
        details: dict[str, tf.Tensor] = {}
        loss = tf.zeros_like(mask[:, 0, 0, 0])
        if _is_old(context):
            return details, loss
        if self.outlines:
            image, truth = evenly_lit(batch["image"]), tf.cast(batch["mask"][..., None], tf.float32)
            with tf.compat.v1.variable_scope("segment/outline"):
                details["outline"], loss = outline_of(
                    image, features, mask, truth, 1 - _ignored(batch), context
                )
        if context.num_kinds > 1:
            with tf.compat.v1.variable_scope("segment/kinds"):
                details["kinds"], kind_loss = kinds_of(features, mask, batch, context)
            loss += kind_loss
        return details, loss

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
        net = layers.conv2d(pooled, 8, 5, scope="conv1")
        net = layers.conv2d(cells.max_pool(net), 16, 5, scope="conv2")
        net = upcast(layers.conv2d(cells.max_pool(net), 32, 5, scope="conv3"))
        pools = (tf.reduce_mean, tf.reduce_max)
        # Dropout, or the head learns the few training defects by heart and overrules the mask.
        summary = [layers.dropout(tf.concat([p(net, [1, 2]) for p in pools], -1), context, 0.5)]
        mean = tf.reduce_mean(mask, [1, 2])
        # In log-odds, so that a peak of 0.999 still stands well above one of 0.98.
        odds = tf.math.log((mask + _EPSILON) / (1 - mask + _EPSILON))
        count = _PEAK_CELLS_ON_RESNET if self._resnet else _PEAK_CELLS
        peak = cells.peak_of(odds, 1 if self._is_plain(context) else count)
        summary += [mean, peak[:, None]]
        return slim.fully_connected(
            tf.concat(summary, -1),
            2,
            activation_fn=None,
            weights_initializer=_trust_the_mask,
            scope="fully_connected",
        )


def _trust_the_mask(shape: Sequence[int], dtype: tf.DType, **_: Any) -> tf.Tensor:
    """Start by scoring with the last input, the mask's peak, and learn corrections to that.

    From a random start, a few dozen defects train a head that is worse than the mask alone.
    """
    trust = tf.scatter_nd([[shape[0] - 1, 1]], [1.0], shape)
    return tf.cast(trust + tf.random.normal(shape, stddev=0.01), dtype)


def _is_old(context: Context) -> bool:
    """Runs of these formats keep the net, the loss and the score that they began with."""
    return context.run_version in (1, 2)


def _without_padding(batch: Batch) -> Batch:
    """The mirror images of defects are no targets for a net that does not see them."""
    inside = 1 - batch["padding"]
    masks = {n: batch[n] * tf.cast(inside, batch[n].dtype) for n in CLASS_MASKS if n in batch}
    return {**batch, **masks}


def _ignored(batch: Batch) -> tf.Tensor:
    pixels = batch["ignored"] if "ignored" in batch else tf.zeros_like(batch["mask"])
    return tf.cast(pixels, tf.float32)[..., None]
