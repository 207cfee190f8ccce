"""Trades time for memory: a block's activations are computed again in the backward pass."""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
import tf_slim as slim

from towers.context import Context
from towers.engine.op_search import is_random
from towers.errors import UserError
from towers.internals.custom_gradients import detached, with_gradient
from towers.internals.tensorflow_names import scope_counts

_v1 = tf.compat.v1


def recompute(function: Callable[..., Any], context: Context) -> Callable[..., Any]:
    """Returns `function`, which keeps only its inputs and its results for the backward pass.

    It takes any arguments, and returns a tensor or a list or dictionary of them. Its second run has
    the variables, random draws and batch statistics of the first, and updates no state.
    """
    if not context.training or tf.executing_eagerly():
        return function
    return lambda *arguments, **keywords: _Block(
        functools.partial(function, *arguments, **keywords), context
    ).results()


class _Block:
    def __init__(self, call: Callable[[], Any], context: Context) -> None:
        self._call, self._context, self._draws = call, context, context.draws
        self._scope, self._counts = _v1.get_variable_scope(), dict(scope_counts())
        self._defaults, self._settings = slim.current_arg_scope(), contextvars.copy_context()
        self._variables: dict[tuple[str, Any], tf.Tensor] = {}

    def results(self) -> Any:
        graph = _v1.get_default_graph()
        earlier = len(graph.get_operations())
        with _with_getter(self._scope, self._noted):
            results, counts = self._call(), dict(scope_counts())
        scope_counts().update(counts)  # Leaving a scope's object forgets its layers' numbers.
        made = graph.get_operations()[earlier:]
        if any(map(is_random, made)):
            raise UserError(
                "layers.recompute cannot repeat a draw of tf.random or slim.dropout. Use "
                "towers.layers.dropout or context.random_uniform."
            )
        # All that it reads from outside gets a gradient, whether it is an argument or not.
        inside, flat = set(made), tf.nest.flatten(results)
        read = [*(x for op in made for x in op.inputs), *filter(_is_float, flat)]
        sources = [*(x for x in read if x.op not in inside), *self._variables.values()]
        self._sources = [x for x in dict.fromkeys(sources) if _is_float(x)]
        own = [detached(each) for each in filter(_is_float, flat)]
        new = iter(with_gradient(own, self._sources, self._gradients) if own else ())
        return tf.nest.pack_sequence_as(results, [next(new) if _is_float(x) else x for x in flat])

    def _noted(self, getter: Any, name: str, **request: Any) -> tf.Tensor:
        value = self._variables[name, request.get("dtype")] = getter(name, **request)
        return value

    def _again(self, getter: Any, name: str, **request: Any) -> tf.Tensor:
        if (key := (name, request.get("dtype"))) not in self._variables:
            raise UserError(
                f"Recomputed, a block asks for {name}, which it did not at first. It may have read "
                "a loop's variable that has moved on since: pass that as an argument."
            )
        return self._variables[key]

    def _gradients(self, *upstream: tf.Tensor) -> list[tf.Tensor | None]:
        dense = list(map(tf.convert_to_tensor, upstream))
        # Without the wait, TensorFlow would merge the two runs, or make the second at once.
        with tf.control_dependencies(dense), self._as_at_first():
            again = list(filter(_is_float, tf.nest.flatten(self._settings.run(self._call))))
        return list(tf.gradients(again, self._sources, dense, stop_gradients=self._sources))

    @contextlib.contextmanager
    def _as_at_first(self) -> Iterator[None]:
        context = self._context
        now = {name: getattr(context, name) for name in ("draws", *_NOTED)}
        vars(context).update({name: [] for name in _NOTED}, draws=self._draws)
        with _with_getter(self._scope, self._again), slim.arg_scope(self._defaults):
            scope_counts().clear()
            scope_counts().update(self._counts)
            yield
        vars(context).update(now)


_NOTED = ("updates", "reusables", "frozen_calls")


def _with_getter(scope: Any, getter: Callable[..., tf.Tensor]) -> Any:
    return _v1.variable_scope(scope, custom_getter=getter, auxiliary_name_scope=False)


def _is_float(value: Any) -> bool:
    return isinstance(value, tf.Tensor) and value.dtype.is_floating
