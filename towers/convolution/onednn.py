"""Puts ops in a form for which oneDNN, TensorFlow's library of CPU kernels, has fast code.

For some convolutions it has only reference code, which is 100 to 1,000 times slower, and
TensorFlow gives no way to keep a single op from it.
"""

from __future__ import annotations

import copy
import math
import operator
from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.util import _pywrap_util_port

from towers import cpu
from towers.convolution.dft_plan import LARGEST_DIRECT_KERNEL
from towers.convolution.geometry import Geometry

RESTATED = (
    "BatchMatMulV2",
    "Conv2D",
    "Conv2DBackpropFilter",
    "Conv3DBackpropFilterV2",
    "DepthwiseConv2dNativeBackpropFilter",
)


def is_on() -> bool:
    return bool(_pywrap_util_port.IsMklEnabled())


def in_fast_form(op: tf.Operation) -> tf.Tensor | None:
    """The result of an op whose type is in RESTATED; None if the op is fast as it is."""
    if op.type == "BatchMatMulV2":
        return _batched_product(op)
    if op.type == "Conv2D":
        (inputs, kernel), geometry = op.inputs, Geometry.of(op.node_def)
        batch, *sides = inputs.shape.with_rank(4)
        has_groups = sides[-1 if geometry.channels_last else 0] != kernel.shape.with_rank(4)[2]
        if batch in (1, None) and not has_groups and _is_slow_on_one_image(op.node_def):
            return _conv2d_as_volume(inputs, kernel, geometry)
    elif is_on() and op.outputs[0].dtype in (tf.float32, tf.bfloat16):
        return _filter_gradient_in_pieces(op)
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
        pending |= (
            {name} if "_XlaMustCompile" in body.attr and body.attr["_XlaMustCompile"].b else set()
        )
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
        return tf.cond(is_slow, lambda: _conv2d_as_volume(inputs, kernel, geometry), unchanged)

    function = convolve.get_concrete_function(images, images)
    body = copy.deepcopy(function.function_def)
    (result,) = body.signature.output_arg
    body.ret["output"], result.name = body.ret.pop(result.name), "output"  # As consumers name it.
    return [body, *function.graph.as_graph_def().library.function]


def _is_slow_on_one_image(conv2d: tf.compat.v1.NodeDef) -> bool:
    """For one float32 image and no groups, TensorFlow asks for a layout that needs AVX-512."""
    is_float32 = conv2d.attr["T"].type == tf.float32.as_datatype_enum
    return is_float32 and is_on() and cpu.is_x86_without_avx512()


def _batched_product(op: tf.Operation) -> tf.Tensor | None:
    """oneDNN's op by name, where TensorFlow was imported too early for us to switch oneDNN on."""
    is_missed = not is_on() and cpu.wants_onednn()
    if not is_missed or op.outputs[0].dtype != tf.float32 or op.graph.building_function:
        return None
    attributes = {name: op.node_def.attr[name] for name in ("T", "adj_x", "adj_y")}
    attributes["_kernel"] = tf.compat.v1.AttrValue(s=b"MklNameChangeOp")
    with op.graph.gradient_override_map({"_MklBatchMatMulV2": op.type}):
        return op.graph.create_op("_MklBatchMatMulV2", list(op.inputs), attrs=attributes).outputs[0]


def _conv2d_as_volume(inputs: tf.Tensor, kernel: tf.Tensor, geometry: Geometry) -> tf.Tensor:
    """As a 3-D convolution of depth 1, which is fast on one image too."""
    inputs, padding = _channels_last(inputs, geometry), geometry.padding
    if not isinstance(padding, str):
        inputs, padding = tf.pad(inputs, [(0, 0), *padding, (0, 0)]), "VALID"
    outputs = tf.raw_ops.Conv3D(
        input=tf.expand_dims(inputs, 1),
        filter=tf.expand_dims(kernel, 0),
        strides=[1, 1, *geometry.strides, 1],
        padding=padding,
        dilations=[1, 1, *geometry.dilations, 1],
    )
    outputs = tf.squeeze(outputs, 1)
    return outputs if geometry.channels_last else tf.transpose(outputs, [0, 3, 1, 2])


def _filter_gradient_in_pieces(op: tf.Operation) -> tf.Tensor | None:
    """The fast code takes no dilation, large kernel, kernel beyond the image, or padding in depth.

    So the image is padded first, and each piece of the kernel gets its own view of it. Groups are
    taken one by one where there are three channels, which that code mistakes for a colour image.
    """
    geometry, shape = Geometry.of(op.node_def), op.outputs[0].shape
    if not shape.is_fully_defined():
        return None
    *kernel, depth, filters = shape.as_list()
    inputs, upstream = (_channels_last(op.inputs[index], geometry) for index in (0, 2))
    _, *size, channels = inputs.shape.with_rank(len(shape)).as_list()
    is_depthwise = op.type.startswith("Depthwise")
    groups = depth if is_depthwise else (channels or depth) // depth
    apart = groups if 3 in (channels, depth) else 1
    limits = (min(side or 0, LARGEST_DIRECT_KERNEL) for side in size)
    fits = all(map(operator.le, kernel, limits)) and math.prod(kernel[:-2]) == 1
    if fits and max(geometry.dilations) == apart == 1:
        return None
    ends = [depth // apart, filters] if is_depthwise else [depth, filters // apart]

    def gradient(view: tf.Tensor, upstream: tf.Tensor, piece: list[int]) -> tf.Tensor:
        """Of a piece of the kernel, whose extent has been chosen for the first axes."""
        if (axis := len(piece)) == len(kernel):
            return getattr(tf.raw_ops, op.type)(
                input=view,
                filter_sizes=[*piece, *ends],
                out_backprop=upstream,
                strides=[1, *geometry.strides, 1],
                padding="VALID",
            )
        dilation, parts = geometry.dilations[axis], []
        most = LARGEST_DIRECT_KERNEL if dilation == 1 else 1
        reach = (_sides(upstream)[axis] - 1) * geometry.strides[axis]
        for start in range(0, kernel[axis], most):
            taps = min(most, kernel[axis] - start)
            rows = slice(start * dilation, start * dilation + reach + taps)
            parts.append(gradient(view[:, *[slice(None)] * axis, rows], upstream, [*piece, taps]))
        return tf.concat(parts, axis)

    padded = tf.pad(inputs, [(0, 0), *geometry.margins(_sides(inputs), kernel), (0, 0)])
    pairs = zip(tf.split(padded, apart, -1), tf.split(upstream, apart, -1), strict=True)
    return tf.concat([gradient(*pair, []) for pair in pairs], -2 if is_depthwise else -1)


def _sides(images: tf.Tensor) -> list[int]:
    sides = images.shape.as_list()[1:-1]
    return [side or tf.shape(images)[axis] for axis, side in enumerate(sides, 1)]


def _channels_last(images: tf.Tensor, geometry: Geometry) -> tf.Tensor:
    order = [0, *range(2, len(geometry.strides) + 2), 1]
    return images if geometry.channels_last else tf.transpose(images, order)
