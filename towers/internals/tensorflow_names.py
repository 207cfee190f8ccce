"""What TensorFlow does not make public. Any release may change it, so each has a test."""

from __future__ import annotations

import contextlib
import re
import sys
import traceback
from collections.abc import Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.client.timeline import Timeline
from tensorflow.python.distribute.cluster_resolver.slurm_cluster_resolver import (
    expand_tasks_per_node,
)
from tensorflow.python.eager.context import eager_mode
from tensorflow.python.framework.config import disable_op_determinism, is_op_determinism_enabled
from tensorflow.python.framework.kernels import get_registered_kernels_for_op
from tensorflow.python.lib.io import _pywrap_file_io
from tensorflow.python.ops import custom_gradient, variable_scope
from tensorflow.python.saved_model.loader_impl import SavedModelLoader
from tensorflow.python.util import _pywrap_util_port

__all__ = [
    "SavedModelLoader",
    "Timeline",
    "eager_mode",
    "expand_tasks_per_node",
    "get_registered_kernels_for_op",
]

TRAINING_ATTRIBUTES = ("_class", "_gradient_op_type")  # Colocation, and a gradient of our own.


def is_onednn_on() -> bool:
    return bool(_pywrap_util_port.IsMklEnabled())


def onednn_product(op: tf.Operation) -> tf.Tensor:
    """Builds a BatchMatMulV2 again as oneDNN's op, which runs also while oneDNN is off."""
    attributes = {name: op.node_def.attr[name] for name in ("T", "adj_x", "adj_y")}
    attributes["_kernel"] = tf.compat.v1.AttrValue(s=b"MklNameChangeOp")
    with op.graph.gradient_override_map({"_MklBatchMatMulV2": op.type}):
        new = op.graph.create_op("_MklBatchMatMulV2", [*op.inputs], name="onednn", attrs=attributes)
    return new.outputs[0]


@contextlib.contextmanager
def op_determinism() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if not is_op_determinism_enabled():
            tf.config.experimental.enable_op_determinism()
            stack.callback(disable_op_determinism)
        yield


@contextlib.contextmanager
def effects_in_branches(graph: tf.Graph) -> Iterator[None]:
    """A cond or a loop that is built in this block runs its prints, as under `tf.function`."""
    earlier, graph._add_control_dependencies = graph._add_control_dependencies, True
    try:
        yield
    finally:
        graph._add_control_dependencies = earlier


def untie(op: tf.Operation, device: str) -> None:
    """Ends its colocation with other ops, and puts it on `device`."""
    op._clear_attr("_class")
    op._set_device(device)


def replace_input(op: tf.Operation, tensor: tf.Tensor) -> None:
    op._update_input(0, tensor)


def run_after(op: tf.Operation, earlier: tf.Operation) -> None:
    op._add_control_input(earlier)


def nodes_of_function(graph: tf.Graph, name: str) -> Any:
    return graph._get_function(name).cached_definition.node_def


def scope_counts() -> dict[str, int]:
    """The table by which a layer without a scope gets a number, as in `Conv_2`."""
    counts: dict[str, int] = variable_scope.get_variable_scope_store().variable_scopes_count
    return counts


def is_in_custom_gradient() -> bool:
    """Tells whether `tf.custom_gradient` or `tf.recompute_grad` has called the caller."""
    decorator = custom_gradient._graph_mode_decorator.__code__
    return any(frame.f_code is decorator for frame, _ in traceback.walk_stack(sys._getframe()))


def forward_op(op: tf.Operation) -> tf.Operation:
    """The op whose gradient this one helps to compute, or else itself."""
    return op._original_op or op


def must_compile(function: Any) -> bool:
    """Tells whether XLA runs this FunctionDef."""
    return "_XlaMustCompile" in function.attr and function.attr["_XlaMustCompile"].b


def read_range(path: str, start: int, length: int) -> bytes:
    """Not by `GFile`, which fetches half a megabyte whatever it is asked for."""
    stream = _pywrap_file_io.BufferedInputStream(path, max(length, 1))
    stream.seek(start)
    return bytes(stream.read(length))


def steps_of(dataset: tf.data.Dataset) -> Iterator[tf.data.Dataset]:
    """Yields it, and then each data set that it was made from."""
    yield dataset
    for earlier in dataset._inputs()[:1]:
        yield from steps_of(earlier)


def find_op(error: tf.errors.OpError, graph: tf.Graph) -> None:
    """An assert fails inside a function, and only its text names ops of the graph."""
    for name in re.findall(r"tower_\d+/[\w./]+", error.message) if error.op is None else ():
        with contextlib.suppress(KeyError):
            error._op = graph.get_operation_by_name(name)


def reword(error: tf.errors.OpError, message: str) -> None:
    error._message, error._op = (
        message,
        None,
    )  # With its op, it would print all of that one's frames.
