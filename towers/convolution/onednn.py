"""Puts ops in a form for which oneDNN, TensorFlow's library of CPU kernels, has fast code.

For some convolutions it has only reference code, which is 100 to 1,000 times slower, and
TensorFlow gives no way to keep a single op from it.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from towers.convolution import forms
from towers.convolution.geometry import Geometry
from towers.internals import cpu
from towers.internals.tensorflow_names import is_onednn_on, must_compile, onednn_product

RESTATED = (
    "BatchMatMulV2",
    "Conv2D",
    "Conv2DBackpropFilter",
    "Conv2DBackpropInput",
    "Conv3DBackpropInputV2",
    "DepthwiseConv2dNativeBackpropInput",
    "Conv3DBackpropFilterV2",
    "DepthwiseConv2dNativeBackpropFilter",
)


def in_fast_form(op: tf.Operation) -> tf.Tensor | None:
    """The result of an op whose type is in RESTATED; None if the op is fast as it is."""
    if op.type == "BatchMatMulV2":
        return _batched_product(op)
    if op.type == "Conv2D":
        (inputs, kernel), geometry = op.inputs, Geometry.of(op.node_def)
        batch, *sides = inputs.shape.with_rank(4)
        has_groups = sides[-1 if geometry.channels_last else 0] != kernel.shape.with_rank(4)[2]
        if batch in (1, None) and not has_groups and _is_slow_on_one_image(op.node_def):
            return forms.conv2d_as_volume(inputs, kernel, geometry)
    elif is_onednn_on() and op.outputs[0].dtype in (tf.float32, tf.bfloat16):
        is_by_filter = "Filter" in op.type
        return (
            forms.filter_gradient_in_pieces if is_by_filter else forms.input_gradient_without_stride
        )(op)
    return None


def restate_saved_graph(graph: tf.compat.v1.GraphDef) -> None:
    """Does for a graph that only predicts what `in_fast_form` does while one is built."""
    library, made = graph.library, {}
    compiled = _compiled_functions(library.function)
    bodies = (body for body in library.function if body.signature.name not in compiled)
    for node in (*graph.node, *(node for body in bodies for node in body.node_def)):
        if node.op == "Conv2D" and _is_slow_on_one_image(node):
            geometry = Geometry.of(node)
            if geometry not in made:
                made[geometry] = _function_like(node)
            node.op = made[geometry][0].signature.name
            node.ClearField("attr")
    library.function.extend(body for bodies in made.values() for body in bodies)


def _compiled_functions(functions: Sequence[Any]) -> set[str]:
    """Those that XLA runs, as it does Keras's grouped convolutions. They never meet oneDNN."""
    calls, pending = {}, set()
    for body in functions:
        name = body.signature.name
        calls[name] = {a.func.name for node in body.node_def for a in node.attr.values()} - {""}
        pending |= {name} if must_compile(body) else set()
    compiled: set[str] = set()
    while pending:
        compiled |= pending
        pending = {called for name in pending for called in calls.get(name, ())} - compiled
    return compiled


def _function_like(conv2d: tf.compat.v1.NodeDef) -> list[Any]:
    """A FunctionDef for any shapes, since a saved graph does not tell them; then those it calls."""
    geometry, images = Geometry.of(conv2d), tf.TensorSpec([None] * 4)
    attributes = {name: value for name, value in conv2d.attr.items() if name[0] != "_"}

    @tf.function(autograph=False)
    def convolve(inputs: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        def unchanged() -> tf.Tensor:
            graph = tf.compat.v1.get_default_graph()
            return graph.create_op("Conv2D", [inputs, kernel], attrs=attributes).outputs[0]

        shape, channels = tf.shape(inputs), 3 if geometry.channels_last else 1
        is_slow = tf.equal(shape[0], 1) & tf.equal(shape[channels], tf.shape(kernel)[2])
        return tf.cond(is_slow, lambda: forms.conv2d_as_volume(inputs, kernel, geometry), unchanged)

    function = convolve.get_concrete_function(images, images)
    body = copy.deepcopy(function.function_def)
    (result,) = body.signature.output_arg
    body.ret["output"], result.name = body.ret.pop(result.name), "output"  # As consumers name it.
    return [body, *function.graph.as_graph_def().library.function]


def _is_slow_on_one_image(conv2d: tf.compat.v1.NodeDef) -> bool:
    """For one float32 image and no groups, TensorFlow asks for a layout that needs AVX-512."""
    is_float32 = conv2d.attr["T"].type == tf.float32.as_datatype_enum
    return is_float32 and is_onednn_on() and cpu.is_x86_without_avx512()


def _batched_product(op: tf.Operation) -> tf.Tensor | None:
    """oneDNN's op by name, where TensorFlow was imported too early for us to switch oneDNN on."""
    is_missed = not is_onednn_on() and cpu.wants_onednn()
    if not is_missed or op.outputs[0].dtype != tf.float32 or op.graph.building_function:
        return None
    return onednn_product(op)
