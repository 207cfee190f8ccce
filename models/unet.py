"""UNet (Ronneberger, Fischer and Brox, 2015), with padding, batch norm and ELU."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar

import tensorflow as tf
import tf_slim as slim

from towers import Context, Loss, Model, Outputs, Stage, UserError, layers
from towers.data.source import IGNORE_INDEX
from towers.models.common import CHANNELS, require_share, shrunk_size, upcast

_DROPOUT_LEVELS = (3, 4)  # Counted from 1: those of 128 and 256 channels, by default.


class UNet(Model):
    """Gives logits of the image's own size, whatever that is."""

    task = "segmentation"
    demo: ClassVar[Mapping[str, Any]] = {
        "set": {"widths": (8, 16, 32, 64, 128)},
        "train_steps": 200,
        "learning_rate": 1e-2,
    }

    widths: Annotated[tuple[int, ...], CHANNELS] = (
        32,
        64,
        128,
        256,
        512,
    )  # One a level, each at half the last's size.
    dropout: float = 0.2
    recompute: bool = False  # Saves memory, by computing each level again in the backward pass.

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        require_share("dropout", self.dropout)
        if min(self.widths, default=0) < 1:
            raise UserError(f"widths must be channel counts such as 16,32,64, not {self.widths}.")

    def stages(self) -> Sequence[Stage]:
        augment = ("flip", "scale", "shift", "contrast")
        return [Stage("train", batch_size=8, epochs=60, learning_rate=2e-3, augment=augment)]

    def image_size(self, typical: tuple[int, int]) -> tuple[int, int]:
        return shrunk_size(typical, pixels=128 * 128, least=16, multiple=16)

    def tower(self, batch: Mapping[str, tf.Tensor], context: Context) -> Outputs:
        logits = upcast(self.logits(batch["image"], context))
        mask = tf.cast(batch["mask"], tf.int32)
        target = tf.one_hot(mask, context.num_classes, dtype=logits.dtype)
        loss = tf.reduce_logsumexp(logits, axis=-1) - tf.reduce_sum(target * logits, axis=-1)
        return Outputs(
            losses={"cross_entropy": Loss(loss, weights=tf.not_equal(mask, IGNORE_INDEX))},
            predictions={"logits": logits},
        )

    def logits(self, image: tf.Tensor, context: Context) -> tf.Tensor:
        """[samples, height, width, classes], from images in [0, 1]."""
        down, up = self._down, self._up
        if self.recompute:
            down, up = layers.recompute(down, context), layers.recompute(up, context)
        net, skips = down(2 * image - 1, 1, context), []
        for level in range(2, len(self.widths) + 1):
            skips.append(net)
            net = down(net, level, context)
        for level, skip in reversed(list(enumerate(skips, 1))):
            net = up(net, skip, level, context)
        return slim.conv2d(net, context.num_classes, 1, activation_fn=None, scope="logits")

    def _down(self, net: tf.Tensor, level: int, context: Context) -> tf.Tensor:
        net = slim.max_pool2d(net, 2, padding="SAME") if level > 1 else net
        return self._level(net, level, context, "down")

    def _up(self, net: tf.Tensor, skip: tf.Tensor, level: int, context: Context) -> tf.Tensor:
        _, height, width, channels = skip.shape
        net = slim.conv2d_transpose(
            net, channels, 2, stride=2, activation_fn=None, scope=f"up{level}/upsample"
        )
        # Pooling rounds odd sides up, so doubling may overshoot by a pixel.
        net = tf.concat([skip, net[:, :height, :width]], axis=-1)
        return self._level(net, level, context, "up")

    def _level(self, net: tf.Tensor, level: int, context: Context, direction: str) -> tf.Tensor:
        for number in (1, 2):
            net = slim.conv2d(
                net,
                self.widths[level - 1],
                3,
                activation_fn=tf.nn.elu,
                normalizer_fn=layers.batch_norm,
                normalizer_params={"context": context},
                scope=f"{direction}{level}/conv{number}",
            )
        return layers.dropout(net, context, self.dropout) if level in _DROPOUT_LEVELS else net
