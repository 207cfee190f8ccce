"""A teacher: the model's own layers, on weights that follow the trained ones."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from towers.context import Context
from towers.errors import UserError

_v1 = tf.compat.v1


@contextlib.contextmanager
def teacher(context: Context, decay: float = 0.99, scope: str = "teacher") -> Iterator[None]:
    """Within this block, layers that exist already use moving averages of their variables.

    An average is `decay * average + (1 - decay) * variable`, and the plain mean while the steps are
    few. It is stored under `scope`, and gets no gradient.
    """
    if not 0 <= decay < 1:
        raise UserError(f"teacher got decay={decay}. Give a number from 0 to below 1.")
    outside, graph, kept = _v1.get_variable_scope(), _v1.get_default_graph(), len(context.updates)
    dtype = tf.float64 if context.dtype == tf.float64 else tf.float32
    updates: dict[str, tuple[tf.Tensor, tf.Tensor]] = {}

    def stored(name: str, shape: Any) -> tf.Tensor:
        with _v1.variable_scope(outside, reuse=_v1.AUTO_REUSE, auxiliary_name_scope=False):
            zeros = _v1.zeros_initializer()
            return _v1.get_variable(f"{scope}/{name}", shape, dtype, zeros, trainable=False)

    steps = stored("steps", [])
    share = tf.maximum(1 / (steps + 1), 1 - decay)

    def averaged(getter: Any, name: str, **request: Any) -> tf.Tensor:
        if not (wanted := tf.as_dtype(request.get("dtype") or dtype)).is_floating:
            return getter(name, **request)
        if name not in updates:
            student = getter(name, **request | {"dtype": dtype, "reuse": True})
            # The caller may be inside a tf.cond or a loop, whose tensors cannot be used outside.
            with contextlib.nullcontext() if tf.executing_eagerly() else graph.as_default():
                old = stored(name, student.shape)
                updates[name] = old, old + share * (tf.stop_gradient(student) - old)
        return tf.cast(updates[name][1], wanted)

    with _v1.variable_scope(outside, custom_getter=averaged, auxiliary_name_scope=False):
        yield
    # Its norms' statistics follow the student's too, and not its own batches.
    context.updates[kept:] = [(steps, steps + 1), *updates.values()]
