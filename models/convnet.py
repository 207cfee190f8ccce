"""A small classifier for small images."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import tensorflow as tf
import tf_slim as slim

from towers import Context, Stage
from towers.models.classifier import Classifier
from towers.models.common import require_size, shrunk_size

_LEAST_SIDE = 18  # Leaves the last convolution one pixel.


class ConvNet(Classifier):
    """Three unpadded convolutions and two dense layers."""

    demo: ClassVar[Mapping[str, Any]] = {"batch_size": 64, "train_steps": 500}

    def stages(self) -> Sequence[Stage]:
        return [Stage("train", batch_size=128, epochs=10, learning_rate=3e-3)]

    def image_size(self, typical: tuple[int, int]) -> tuple[int, int]:
        return shrunk_size(typical, pixels=64 * 64, least=_LEAST_SIDE)

    def logits(self, image: tf.Tensor, context: Context) -> tf.Tensor:
        require_size(image, _LEAST_SIDE, "ConvNet")
        # The pools round down, so the last rows and columns of most sizes reach no logit.
        height, width = (side - (side - _LEAST_SIDE) % 4 for side in image.shape[1:3])
        net = 2 * image[:, :height, :width] - 1
        with slim.arg_scope([slim.conv2d], kernel_size=3, padding="VALID"):
            for scope, filters in (("conv1", 32), ("conv2", 64)):
                net = slim.conv2d(net, filters, activation_fn=None, scope=scope)
                net = tf.nn.relu(slim.max_pool2d(net, 2))  # As before the pool, on a quarter.
            net = slim.conv2d(net, 64, scope="conv3")
        net = tf.reshape(net, [-1, net.shape[1:].num_elements()])
        net = slim.fully_connected(net, 64, scope="dense")
        return slim.fully_connected(net, context.num_classes, activation_fn=None, scope="logits")
