"""Trades time for memory: a block's activations are computed again in the backward pass."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
import tf_slim as slim

from towers.context import Context
from towers.engine.op_search import is_random
from towers.errors import UserError
from towers.internals.custom_gradients import DETACHED, detached, with_gradient
from towers.internals.tensorflow_names import scope_counts

_v1 = tf.compat.v1
_CHANGED = (
    "In its second run, a block of layers.recompute reads something else than in its first. It may "
    "use a name that has been given a new value since, as in a loop: pass that as an argument."
)


def recompute(function: Callable[..., Any], context: Context) -> Callable[..., Any]:
    """Returns `function`, which keeps only its inputs and its results for the backward pass.

    It takes any arguments, and returns a tensor or a list or dictionary of them. Its second run has
    the variables, random draws and batch statistics of the first, and updates no state.
    """
    if not context.training or tf.executing_eagerly():
        return function

    def recomputed(*arguments: Any, **keywords: Any) -> Any:
        listed, named = _copied(arguments), _copied(keywords)  # The caller's lists may grow.
        return _Block(lambda: function(*_copied(listed), **_copied(named)), context).results()

    return recomputed


class _Block:
    def __init__(self, call: Callable[[], Any], context: Context) -> None:
        self._call, self._context, self._draws = call, context, list(context.draws)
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
        flat, self._numbers = tf.nest.flatten(results), _numbers(made)
        sources = [*_read_from_outside(made, flat), *self._variables.values()]
        self._sources = [x for x in dict.fromkeys(sources) if _is_float(x)]
        own = [detached(each) for each in filter(_is_float, flat)]
        new = iter(with_gradient(own, self._sources, self._gradients) if own else ())
        return tf.nest.pack_sequence_as(results, [next(new) if _is_float(x) else x for x in flat])

    def _noted(self, getter: Any, name: str, **request: Any) -> tf.Tensor:
        value = self._variables[name, request.get("dtype")] = getter(name, **request)
        return value

    def _again(self, getter: Any, name: str, **request: Any) -> tf.Tensor:
        if (key := (name, request.get("dtype"))) not in self._variables:
            raise UserError(_CHANGED)
        return self._variables[key]

    def _gradients(self, *upstream: tf.Tensor) -> list[tf.Tensor | None]:
        dense = list(map(tf.convert_to_tensor, upstream))
        graph = _v1.get_default_graph()
        earlier = len(graph.get_operations())
        # Without the wait, TensorFlow would merge the two runs, or make the second at once.
        with tf.control_dependencies(dense), self._as_at_first():
            again = list(filter(_is_float, tf.nest.flatten(self._settings.run(self._call))))
        made, known = graph.get_operations()[earlier:], set(self._sources)
        strange = set(_read_from_outside(made, again)) - known - set(graph.get_collection(DETACHED))
        if any(map(_is_float, strange)) or not _numbers(made) <= self._numbers:
            raise UserError(_CHANGED)
        return list(tf.gradients(again, self._sources, dense, stop_gradients=self._sources))

    @contextlib.contextmanager
    def _as_at_first(self) -> Iterator[None]:
        context = self._context
        noted = context.draws, context.updates, context.reusables, context.frozen_calls
        now: list[tuple[Any, Any]] = [(each, list(each)) for each in noted]
        context.draws[:] = self._draws
        with _with_getter(self._scope, self._again), slim.arg_scope(self._defaults):
            scope_counts().clear()
            scope_counts().update(self._counts)
            yield
        for each, items in now:
            each[:] = items


def _copied(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_copied, value))
    return {key: _copied(x) for key, x in value.items()} if type(value) is dict else value


def _read_from_outside(made: list[tf.Operation], results: list[Any]) -> list[tf.Tensor]:
    inside, read = set(made), (x for op in made for x in op.inputs)
    return [x for x in (*read, *filter(_is_float, results)) if x.op not in inside]


def _numbers(made: list[tf.Operation]) -> set[str]:
    constants = (op.outputs[0] for op in made if op.type == "Const")
    return {repr(tf.get_static_value(x)) for x in constants if _is_float(x) and not x.shape.rank}


def _with_getter(scope: Any, getter: Callable[..., tf.Tensor]) -> Any:
    return _v1.variable_scope(scope, custom_getter=getter, auxiliary_name_scope=False)


def _is_float(value: Any) -> bool:
    return isinstance(value, tf.Tensor) and value.dtype.is_floating
