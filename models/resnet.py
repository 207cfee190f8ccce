"""ResNets (He, Zhang, Ren and Sun, 2016) as timm builds them, with strides on the 3x3 kernels."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import tensorflow as tf
import tf_slim as slim

from towers import Context, Stage, layers
from towers.models.common import HE_NORMAL
from towers.models.pretrainable import Pretrainable

Clear = Callable[[tf.Tensor], tf.Tensor]


def _as_it_is(net: tf.Tensor) -> tf.Tensor:
    return net


class ResNet(Pretrainable):
    """A subclass says how many blocks each of the four layers has, and of which kind."""

    depths: ClassVar[tuple[int, int, int, int]]
    # A block's convolutions: the kernel, and the channels in multiples of the layer's width.
    convolutions: ClassVar[tuple[tuple[int, int], ...]] = ((3, 1), (3, 1))

    head_scope = "fc"
    last_block_scopes = ("layer4",)
    from_scratch = Stage(
        "train",
        batch_size=64,
        epochs=40,
        optimizer="momentum",
        nesterov=True,
        learning_rate=0.2,
        reference_batch=256,
        warmup=0.1,
        weight_decay=5e-4,
        augment=("flip", "crop"),
    )
    demo_from_scratch: ClassVar[Mapping[str, Any]] = {
        "set": {"width": 16},
        "train_steps": 300,
        "augment": ("flip", "shift"),
    }

    def trunk(self, image: tf.Tensor, context: Context) -> tf.Tensor:
        return self.trunk_layers(image, context)[-1]

    def trunk_layers(
        self, image: tf.Tensor, context: Context, clear: Clear = _as_it_is
    ) -> list[tf.Tensor]:
        """What `layer1` to `layer3` give, at a 4th, an 8th and a 16th of the image's size.

        `clear` is applied to all that a convolution or a pooling reads.
        """
        with self._without_outer_norms(context):
            net = _convolve(clear(image), self.width, 7, 2, "conv1")
        net = clear(tf.nn.relu(layers.batch_norm(net, context, scope="bn1")))
        # After ReLU, a padded 0 never wins.
        net = clear(slim.max_pool2d(_pad(net, 3), 3, stride=2))
        outputs = []
        for number in (1, 2, 3):
            outputs.append(net := self._layer(net, number, context, clear))
        return outputs

    def last_block(self, net: tf.Tensor, context: Context) -> tf.Tensor:
        return self._layer(net, 4, context, _as_it_is)

    def _layer(self, net: tf.Tensor, number: int, context: Context, clear: Clear) -> tf.Tensor:
        for index in range(self.depths[number - 1]):
            stride = 2 if number > 1 and index == 0 else 1
            with (
                tf.compat.v1.variable_scope(f"layer{number}/{index}"),
                self._without_outer_norms(context),
            ):
                net = self._block(net, self.width * 2 ** (number - 1), stride, context, clear)
        return net

    def _block(
        self, inputs: tf.Tensor, width: int, stride: int, context: Context, clear: Clear
    ) -> tf.Tensor:
        net, strided = inputs, [kernel for kernel, _ in self.convolutions].index(3) + 1
        for number, (kernel, widening) in enumerate(self.convolutions, 1):
            step = stride if number == strided else 1
            net = _convolve(net, width * widening, kernel, step, f"conv{number}")
            if number < len(self.convolutions):
                net = clear(tf.nn.relu(layers.batch_norm(net, context, scope=f"bn{number}")))
        # With a scale of 0 each block starts as the identity, which bears a high learning rate.
        zeros = tf.compat.v1.zeros_initializer()
        net = layers.batch_norm(net, context, gamma_initializer=zeros, scope=f"bn{number}")
        if stride > 1 or inputs.shape[-1] != net.shape[-1]:
            inputs = _convolve(inputs, net.shape[-1], 1, stride, "downsample/0")
            inputs = layers.batch_norm(inputs, context, scope="downsample/1")
        return clear(tf.nn.relu(inputs + net))


class ResNet18(ResNet):
    recommended = "timm/resnet18.a1_in1k"
    depths = (2, 2, 2, 2)


class ResNet34(ResNet):
    recommended = "timm/resnet34.a1_in1k"
    depths = (3, 4, 6, 3)


class ResNet50(ResNet):
    recommended = "timm/resnet50.a1_in1k"
    depths = (3, 4, 6, 3)
    convolutions = ((1, 1), (3, 1), (1, 4))


def _convolve(net: tf.Tensor, channels: int, kernel: int, stride: int, scope: str) -> tf.Tensor:
    return slim.conv2d(
        net if stride == 1 else _pad(net, kernel),
        channels,
        kernel,
        stride=stride,
        padding="SAME" if stride == 1 else "VALID",
        activation_fn=None,
        weights_initializer=HE_NORMAL,
        biases_initializer=None,
        scope=scope,
    )


def _pad(net: tf.Tensor, kernel: int) -> tf.Tensor:
    """Equally on all sides, as PyTorch does. At stride 2, SAME would be off by a pixel."""
    margin = [kernel // 2] * 2
    return tf.pad(net, [[0, 0], margin, margin, [0, 0]]) if kernel > 1 else net
