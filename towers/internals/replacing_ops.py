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

    def callback(op_type: str, inputs: Any, attrs: Any, outputs: Any, *_: Any, **made: Any) -> Any:
        if made.get("graph") is None:
            return None
        if op_type.startswith(types) and (result := replace(outputs[0].op)) is not None:
            result.set_shape(outputs[0].shape)
            return [result]
        # Not None, which the next callback would get, nor a tuple, which concat's gradient refuses.
        return outputs and list(outputs)

    op_callbacks.add_op_callback(callback)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(callback)


@contextlib.contextmanager
def watching_eager_ops(watch: Callable[[str, Any, dict[str, Any], Any], None]) -> Iterator[None]:
    """`watch` gets each op's type, inputs, attributes and outputs."""

    def callback(op_type: str, inputs: Any, attrs: Any, outputs: Any, *_: Any, **made: Any) -> None:
        if made.get("graph") is None:
            watch(
                tf.compat.as_text(op_type),
                inputs,
                dict(zip(attrs[::2], attrs[1::2], strict=True)),
                outputs,
            )

    op_callbacks.add_op_callback(callback)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(callback)


def replace_its_ops_too() -> None:
    """Within `replace`: the ops that it builds from here on may be replaced in their turn."""
    context.context().invoking_op_callbacks = False
