"""Replaces ops as they are built, whichever library asks for them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.framework import op_callbacks


@contextlib.contextmanager
def replacing_ops(
    types: tuple[str, ...], replace: Callable[[tf.Operation], tf.Tensor | None]
) -> Iterator[None]:
    """`replace` gets each op whose type starts with one of `types`, and may give another result.

    The op stays in the graph, but nothing uses it.
    """

    def callback(op_type: str, inputs: Any, attrs: Any, outputs: Any, **made: Any) -> Any:
        if made["graph"] is None:
            return None
        if op_type.startswith(types) and (result := replace(outputs[0].op)) is not None:
            result.set_shape(outputs[0].shape)
            return [result]
        return outputs  # Not None, which TensorFlow would hand to the next callback.

    op_callbacks.add_op_callback(callback)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(callback)


def replace_its_ops_too() -> None:
    """Within `replace`: the ops that it builds from here on may be replaced in their turn."""
    context.context().invoking_op_callbacks = False
