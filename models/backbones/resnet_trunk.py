"""A pretrained ResNet as the eyes of a defect detector."""

from __future__ import annotations

import dataclasses

import numpy as np
import tensorflow as tf

from towers import Context, UserError
from towers.config.fields import refuse_unknown
from towers.models.pretrainable import standardize
from towers.models.resnet import Clear, ResNet, ResNet18, ResNet34, ResNet50
from towers.models.timm_weights import read_timm_weights

RESNET18 = "timm/resnet18.a1_in1k"
_SCOPE = "resnet"
_NETS: dict[str, type[ResNet]] = {"18": ResNet18, "34": ResNet34, "50": ResNet50}


def layout_of(pretrained: str) -> str:
    """The depth and width of the ResNet in these weights, such as `18x64`.

    A run stores it as an option, and so needs the weights only when it starts.
    """
    if pretrained == RESNET18:  # Making the default model downloads nothing.
        return "18x64"
    weights = read_timm_weights(pretrained)
    if "conv1/weights" not in weights or "layer3/1/conv1/weights" not in weights:
        raise UserError(
            f"{pretrained} does not hold a ResNet-18, -34 or -50 in timm's layout, nor a DINOv2 "
            "in that of Transformers. Give --pretrained one of those, or auto."
        )
    is_deep = "layer3/2/conv1/weights" in weights
    depth = 50 if "layer1/0/conv3/weights" in weights else 34 if is_deep else 18
    return f"{depth}x{weights['conv1/weights'].shape[-1]}"


def trunk_weights(layout: str, pretrained: str, scope: str = _SCOPE) -> dict[str, np.ndarray]:
    weights = _net(layout, pretrained).initial_weights()
    unused = ("layer4/", "fc/")
    return {f"{scope}/{name}": v for name, v in weights.items() if not name.startswith(unused)}


def trunk_features(
    layout: str, image: tf.Tensor, context: Context, clear: Clear = tf.identity, scope: str = _SCOPE
) -> list[tf.Tensor]:
    """Those of `layer2` and `layer3`, at an 8th and a 16th of the size of an image in [0, 1].

    Its norms keep their pretrained statistics also when it is trained, since batches are small.
    """
    with tf.compat.v1.variable_scope(scope, reuse=tf.compat.v1.AUTO_REUSE):
        frozen = dataclasses.replace(context, training=False, outer_norms=False)
        outputs = _net(layout).trunk_layers(standardize(image), frozen, clear)
    return outputs[1:]


def _net(layout: str, pretrained: str | None = None) -> ResNet:
    depth, _, width = layout.partition("x")
    refuse_unknown([depth], _NETS, "depth of a ResNet")
    return _NETS[depth](width=width or 64, pretrained=pretrained)
