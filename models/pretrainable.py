"""Classifiers that train from scratch, or are fine-tuned from timm's weights."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar

import numpy as np
import tensorflow as tf
import tf_slim as slim

from towers import Context, Stage, UserError
from towers.models.classifier import Classifier
from towers.models.common import WIDTH, shrunk_size, upcast
from towers.models.timm_weights import read_timm_weights

_IMAGENET_SIDE = 224
_IMAGENET_SCALING = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


class Pretrainable(Classifier):
    """A trunk, a last block and a linear head, whose scopes are timm's module names."""

    recommended: ClassVar[str]  # The weights of `--pretrained auto`.
    head_scope: ClassVar[str]
    last_block_scopes: ClassVar[tuple[str, ...]]
    from_scratch: ClassVar[Stage]
    demo_from_scratch: ClassVar[Mapping[str, Any]]

    width: Annotated[int, WIDTH] = (
        64  # Channels of the first convolution; all later layers scale with it.
    )
    pretrained: str | None = None  # A Hugging Face name, or a safetensors file.

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        if self.pretrained == "auto":
            self.pretrained = self.recommended

    def trunk(self, image: tf.Tensor, context: Context) -> tf.Tensor:
        """All that fine-tuning leaves frozen, on standardised colour images."""
        raise NotImplementedError

    def last_block(self, net: tf.Tensor, context: Context) -> tf.Tensor:
        """The feature map whose mean the head sees."""
        raise NotImplementedError

    def _without_outer_norms(self, context: Context) -> contextlib.AbstractContextManager[Any]:
        """Keeps out the normaliser of a scope around it, such as SegDecNet's around a backbone."""
        if context.outer_norms:
            return contextlib.nullcontext()
        return slim.arg_scope([slim.conv2d], normalizer_fn=None)

    @property
    def demo(self) -> Mapping[str, Any]:  # type: ignore[override]
        fine_tuning = {"image_size": (64, 64), "train_steps": 100, "augment": (), "views": 1}
        return fine_tuning if self.pretrained else self.demo_from_scratch

    def stages(self) -> Sequence[Stage]:
        if not self.pretrained:
            return [self.from_scratch]
        head = Stage("head", scopes=self.head_scope, epochs=10, learning_rate=3e-3, views=1)
        whole = Stage(
            "whole",
            needs="head",
            optional=True,
            epochs=5,
            optimizer="adamw",
            learning_rate=1e-4,
            weight_decay=0.01,
            augment=("flip", "crop"),
        )
        scopes = (*self.last_block_scopes, self.head_scope)
        last_block = dataclasses.replace(
            whole, name="last_block", scopes=scopes, optional=False, learning_rate=3e-4, views=2
        )
        return [head, last_block, whole]

    def image_size(self, typical: tuple[int, int]) -> tuple[int, int]:
        if self.pretrained:
            return _IMAGENET_SIDE, _IMAGENET_SIDE
        return shrunk_size(typical, pixels=_IMAGENET_SIDE**2, least=32, multiple=32)

    def logits(self, image: tf.Tensor, context: Context) -> tf.Tensor:
        net = self.trunk(standardize(image), context)
        if context.stage.name == "last_block":
            net = context.reusable(net)
        net = tf.reduce_mean(upcast(self.last_block(net, context)), axis=[1, 2])
        if context.stage.name == "head":
            net = context.reusable(net)
        return slim.fully_connected(
            net,
            context.num_classes,
            activation_fn=None,
            weights_initializer=tf.compat.v1.random_normal_initializer(stddev=0.01),
            scope=self.head_scope,
        )

    def initial_weights(self) -> Mapping[str, np.ndarray]:
        """All or nothing: a layer that stayed random would be frozen along with the others."""
        if not self.pretrained:
            return {}
        weights = imagenet_scaling() | read_timm_weights(self.pretrained)
        given, wanted = {name: value.shape for name, value in weights.items()}, self._shapes()
        for name in (*wanted, *given):
            if given.get(name) != wanted.get(name) and not name.startswith(f"{self.head_scope}/"):
                raise UserError(
                    f"{self.pretrained} does not hold a {type(self).__name__} of width "
                    f"{self.width} in timm's layout: {name} is {given.get(name, 'absent')} there, "
                    f"and {wanted.get(name, 'absent')} in the model. Make --model and "
                    "--pretrained agree."
                )
        return weights

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        """Of all variables, found by building the net in a graph that is never run."""
        with tf.Graph().as_default():
            context = Context(
                training=False,
                stage=self.from_scratch,
                num_classes=1,
                dtype=tf.float32,
                progress=tf.zeros([]),
                keys=tf.zeros([1], tf.int64),
                real=None,
                all_sum=tf.identity,
            )
            self.logits(tf.zeros([1, 32, 32, 3]), context)
            return {v.op.name: tuple(v.shape) for v in tf.compat.v1.global_variables()}


def imagenet_scaling() -> dict[str, np.ndarray]:
    """The variables of `standardize`, for weights that bring none."""
    return {f"input/{name}": np.array(value) for name, value in _IMAGENET_SCALING.items()}


def standardize(image: tf.Tensor) -> tf.Tensor:
    """Grey broadcasts to colour. The scaling is variables, so that checkpoints carry it."""
    if image.shape[-1] not in (1, 3):
        raise UserError(f"The images have {image.shape[-1]} channels. Give grey or RGB images.")
    pixels = upcast(image)
    mean, std = (
        tf.compat.v1.get_variable(
            f"input/{name}",
            [3],
            pixels.dtype,
            tf.compat.v1.constant_initializer(value),
            trainable=False,
        )
        for name, value in _IMAGENET_SCALING.items()
    )
    return tf.cast((pixels - mean) / std, image.dtype)
