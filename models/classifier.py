"""What all image classifiers share: a softmax loss on one row of logits an image."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from towers import Context, Model, Outputs
from towers.models.common import require_share, upcast


class Classifier(Model):
    """A subclass writes `logits`."""

    task = "classification"

    label_smoothing: float = 0.1  # The share of each label that is spread over all classes.

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        require_share("label_smoothing", self.label_smoothing)

    def logits(self, image: tf.Tensor, context: Context) -> tf.Tensor:
        """[samples, classes], from images in [0, 1]."""
        raise NotImplementedError

    def tower(self, batch: Mapping[str, tf.Tensor], context: Context) -> Outputs:
        logits = upcast(self.logits(batch["image"], context))
        target = tf.one_hot(batch["label"], context.num_classes, dtype=logits.dtype)
        target = target * (1 - self.label_smoothing) + self.label_smoothing / context.num_classes
        loss = -tf.reduce_sum(target * tf.nn.log_softmax(logits), axis=-1)
        return Outputs(losses={"cross_entropy": loss}, predictions={"logits": logits})
