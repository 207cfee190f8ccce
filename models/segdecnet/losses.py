"""How each of SegDecNet's stages turns the losses of cells and decisions into its own."""

from __future__ import annotations

from collections.abc import Mapping

import tensorflow as tf
import tf_slim as slim

from towers import Context, Loss
from towers.models.cells import dilate, mean_of_highest, rows_of, shrink_like, weighted_mean

_DEEPEST_DEFECT = 8  # In cells; distances to the edge are capped here.
_NO_LOSS = 1e4  # Above any real one, so that it is never the least.

Batch = Mapping[str, tf.Tensor]


def of_stage(context: Context, hard_cells: int, decision_weight: float) -> Separate:
    if context.stage.name == "mixed":
        return Mixed(context, decision_weight)
    return Separate(context, hard_cells)


class Separate:
    """Each half has its own loss. The mask's counts `hard_cells` of the background, or all."""

    def __init__(self, context: Context, hard_cells: int = 0) -> None:
        self._context, self._hard_cells = context, hard_cells

    def seen(self, tensor: tf.Tensor) -> tf.Tensor:
        """Returns what the decision gets of the first half."""
        return tf.identity(tensor)

    def mask(self, losses: tf.Tensor, logits: tf.Tensor, target: tf.Tensor, batch: Batch) -> Loss:
        has_mask, context = batch["has_mask"], self._context
        if losses.shape.rank != 4:
            return Loss(losses, has_mask)
        known = tf.ones_like(target)
        if "ignored" in batch:
            known -= shrink_like(ignored(batch), logits) * (1 - target)
        if not self._hard_cells:
            return Loss(self._by_place(losses * known, target), has_mask)
        hardest = hardest_cells(losses, target, known, self._hard_cells)
        if context.training and context.stage.window:  # It may have missed an unmasked defect.
            return Loss(hardest, has_mask)
        unmasked = multiple_instance_loss(logits)
        return Loss(tf.where(has_mask > 0, hardest, unmasked), tf.ones_like(has_mask))

    def weighed(self, mask: tf.Tensor, decision: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return mask, decision

    def _by_place(self, losses: tf.Tensor, target: tf.Tensor) -> tf.Tensor:
        return losses


class Mixed(Separate):
    """The weight moves from the mask to the decision, whose gradient stops before the mask."""

    def __init__(self, context: Context, decision_weight: float) -> None:
        super().__init__(context)
        self._decision_weight = decision_weight

    def seen(self, tensor: tf.Tensor) -> tf.Tensor:
        return tf.stop_gradient(tensor)

    def weighed(self, mask: tf.Tensor, decision: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        if not self._context.training:
            return mask, decision
        progress = tf.cast(self._context.progress, decision.dtype)
        return mask * (1 - progress), decision * (progress * self._decision_weight)

    def _by_place(self, losses: tf.Tensor, target: tf.Tensor) -> tf.Tensor:
        return losses * centre_weights(target) if self._context.training else losses


def of_labelled(values: tf.Tensor, batch: Batch) -> tf.Tensor:
    """A sample without a label has no loss."""
    is_labelled = tf.cast(batch["label"] >= 0, values.dtype)
    return values * tf.reshape(is_labelled, [-1] + [1] * (values.shape.rank - 1))


def ignored(batch: Batch) -> tf.Tensor:
    pixels = batch["ignored"] if "ignored" in batch else tf.zeros_like(batch["mask"])
    return tf.cast(pixels, tf.float32)[..., None]


def hardest_cells(losses: tf.Tensor, target: tf.Tensor, known: tf.Tensor, count: int) -> tf.Tensor:
    """One loss a sample, from the cells that decide its verdict.

    A mean over all cells barely feels the one speck that raises a false alarm, so only the
    `count` worst cells of the background count. Those beside a defect are left out, as are
    those that are not `known`. A defect adds half its mean loss, and half that of its best cell.
    """
    background = mean_of_highest(losses * (1 - dilate(target)) * known, count)
    best = tf.reduce_min(rows_of(tf.where(target > 0, losses, _NO_LOSS + 0 * losses)), 1)
    has_defect = tf.cast(tf.reduce_max(rows_of(target), 1) > 0, losses.dtype)
    # A cell among many of its like counts less, so a small defect is not lost beside a large one.
    weights = tf.math.divide_no_nan(target, slim.avg_pool2d(target, 9, stride=1, padding="SAME"))
    return background + (weighted_mean(losses, weights) + has_defect * best) / 2


def multiple_instance_loss(logits: tf.Tensor) -> tf.Tensor:
    """The loss of a defective image without a mask: its likeliest cells should be defects."""
    return tf.nn.softplus(-mean_of_highest(logits, 2)) / 2


def centre_weights(target: tf.Tensor) -> tf.Tensor:
    """(D / max D)² inside the mask, D the distance to its edge, where labels are least sure."""
    distance = inner = target
    for _ in range(_DEEPEST_DEFECT - 1):
        inner = -dilate(-inner)
        distance += inner
    deepest = tf.reduce_max(distance, [1, 2, 3], keepdims=True)
    return 1 - target + tf.math.divide_no_nan(distance, deepest) ** 2
