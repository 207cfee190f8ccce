"""Finds ops in a graph: those behind a result, and those that are random or only have effects."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable

import tensorflow as tf

from towers.internals.tensorflow_names import nodes_of_function

_EFFECTS = ("PrintV2", "Assert")
_EFFECTS_IF_UNUSED = ("Print", "CheckNumerics", "CheckNumericsV2", "PyFunc", "EagerPyFunc")


def ancestors(tensors: Iterable[tf.Tensor], ends: Container[tf.Tensor] = ()) -> set[tf.Tensor]:
    """These, and all that they are computed from, as far back as the `ends`."""
    seen, pending = set(), set(tensors)
    while pending:
        seen |= pending
        pending = {x for tensor in pending if tensor not in ends for x in tensor.op.inputs} - seen
    return seen


def holds(op: tf.Operation, is_wanted: Callable[[tf.compat.v1.NodeDef], bool]) -> bool:
    """Tells whether it is such a node, or a cond or a loop with one inside."""

    def holds_one(node: tf.compat.v1.NodeDef) -> bool:
        called = (a.func.name for a in node.attr.values() if a.func.name)
        inner = (each for name in called for each in nodes_of_function(op.graph, name))
        return is_wanted(node) or any(map(holds_one, inner))

    return holds_one(op.node_def)


def is_random(op: tf.Operation) -> bool:
    """Every op with a generator of its own has two seeds."""
    return op.op_def.is_stateful and holds(op, lambda node: "seed2" in node.attr)


def has_effect(op: tf.Operation) -> bool:
    """A session would never run such an op by itself, since no result depends on it."""
    if op.type in _EFFECTS_IF_UNUSED:
        return not any(output.consumers() for output in op.outputs)
    return op.op_def.is_stateful and holds(op, lambda node: node.op in _EFFECTS)
