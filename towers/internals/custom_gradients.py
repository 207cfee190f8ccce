"""Gives a tensor a gradient of our own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

DETACHED = "detached"  # A graph's collection.


def with_gradient(result: Any, inputs: Sequence[tf.Tensor], gradient: Callable[..., Any]) -> Any:
    """`result`, whose upstream gradient `gradient` turns into one for each of `inputs`.

    It is a tensor, or a list of them.
    """
    results = result if isinstance(result, list) else [result]

    @tf.custom_gradient
    def attach(*tensors: tf.Tensor) -> tuple[Any, Callable[..., Sequence[tf.Tensor | None]]]:
        own = list(tensors[: len(results)]) if result is results else tensors[0]
        return own, lambda *upstream: [*[None] * len(results), *gradient(*upstream)]

    return attach(*results, *inputs)


def detached(tensor: tf.Tensor) -> tf.Tensor:
    """A `tf.stop_gradient` before `with_gradient`, which unlike a model's changes no derivative."""
    stopped = tf.stop_gradient(tensor)
    tf.compat.v1.add_to_collection(DETACHED, stopped)
    return stopped


def shaped_like(tensor: tf.Tensor, gradient: tf.Tensor | tf.IndexedSlices) -> tf.Tensor:
    """A tensor's gradient, dense and with all that is known of its shape."""
    dense = tf.convert_to_tensor(gradient)
    dense.set_shape(tensor.shape)
    return dense
