"""VGG16 (Simonyan and Zisserman, 2015) as timm builds it, with convolutions for dense layers."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf
import tf_slim as slim

from towers import Context, Stage, layers
from towers.models.common import HE_NORMAL, require_share, require_size
from towers.models.pretrainable import Pretrainable

# Each block's channels in multiples of `width`, and timm's numbers for its convolutions.
_BLOCKS = ((1, (0, 2)), (2, (5, 7)), (4, (10, 12, 14)), (8, (17, 19, 21)), (8, (24, 26, 28)))
_DENSE_WIDENING, _DENSE_KERNEL = 64, 7


class VGG16(Pretrainable):
    """Its last block is the last three convolutions and the two dense layers after them."""

    recommended = "timm/vgg16.tv_in1k"
    head_scope = "head/fc"
    last_block_scopes = (*(f"features/{number}" for number in _BLOCKS[-1][1]), "pre_logits")
    # Without normalisers, Adam at a low rate is what starts reliably.
    from_scratch = Stage(
        "train",
        epochs=40,
        optimizer="adamw",
        learning_rate=1e-4,
        warmup=0.1,
        weight_decay=0.05,
        augment=("flip", "crop"),
    )
    demo_from_scratch: ClassVar[Mapping[str, Any]] = {
        "set": {"width": 8},
        "train_steps": 500,
        "learning_rate": 1e-3,
        "augment": ("flip", "shift"),
    }

    dropout: float = 0.5  # Between the dense layers.

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        require_share("dropout", self.dropout)

    def trunk(self, image: tf.Tensor, context: Context) -> tf.Tensor:
        require_size(image, 2 ** len(_BLOCKS), "VGG16")
        net = image
        for block in _BLOCKS[:-1]:
            net = self._block(net, context, *block)
        return net

    def last_block(self, net: tf.Tensor, context: Context) -> tf.Tensor:
        net = _stretch(self._block(net, context, *_BLOCKS[-1]), _DENSE_KERNEL)
        channels = self.width * _DENSE_WIDENING
        with (
            self._as_trained(context),
            slim.arg_scope([slim.conv2d], padding="VALID", weights_initializer=HE_NORMAL),
        ):
            net = slim.conv2d(net, channels, _DENSE_KERNEL, scope="pre_logits/fc1")
            if context.trains("pre_logits"):  # Frozen features must stay the same to be cached.
                net = layers.dropout(net, context, self.dropout)
            return slim.conv2d(net, channels, 1, scope="pre_logits/fc2")

    def _as_trained(self, context: Context) -> contextlib.AbstractContextManager[Any]:
        """From scratch, a normaliser from a scope around it is the user's way to add one."""
        return self._without_outer_norms(context) if self.pretrained else contextlib.nullcontext()

    def _block(
        self, net: tf.Tensor, context: Context, widening: int, numbers: tuple[int, ...]
    ) -> tf.Tensor:
        channels = self.width * widening
        for number in numbers:
            scope = f"features/{number}"
            with self._as_trained(context):
                net = slim.conv2d(net, channels, 3, weights_initializer=HE_NORMAL, scope=scope)
        return slim.max_pool2d(net, 2)


def _stretch(net: tf.Tensor, least: int) -> tf.Tensor:
    """Enlarge short sides as adaptive average pooling does: a new cell covers one or two old."""
    for axis in (1, 2):
        if (side := net.shape[axis]) < least:
            edges = np.arange(least + 1) * side
            first, last = edges[:-1] // least, (edges[1:] - 1) // least
            net = (tf.gather(net, first, axis=axis) + tf.gather(net, last, axis=axis)) / 2
    return net
