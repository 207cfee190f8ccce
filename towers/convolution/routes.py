"""Chooses how each convolution on a CPU is computed, whichever library asks for it.

The choice follows from the layer's shape and the CPU. Nothing is timed, so a machine always
chooses the same and a resumed run rounds as an unbroken one.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import math
from collections.abc import Iterator

import tensorflow as tf

from towers.convolution import onednn
from towers.convolution.dft import dft_conv2d
from towers.convolution.dft_plan import choose_tiling
from towers.convolution.geometry import Geometry
from towers.convolution.patches import patch_conv2d
from towers.internals import cpu
from towers.internals.replacing_ops import replace_its_ops_too, replacing_ops

_PRODUCTS = ("Conv2D", "Conv3D", "DepthwiseConv2d", "MatMul", "BatchMatMulV2")
_MOST_PIXELS_FOR_PATCHES = 16
_LEAST_CHANNELS_FOR_PATCHES = 128

_plain = contextvars.ContextVar("plain_convolutions", default=False)
_routing = contextvars.ContextVar("routed_convolutions", default=False)


@contextlib.contextmanager
def plain_convolutions() -> Iterator[None]:
    """Within this block `conv2d` is `slim.conv2d`, as in a graph meant for any device."""
    token = _plain.set(True)
    try:
        yield
    finally:
        _plain.reset(token)


@contextlib.contextmanager
def routed_convolutions(portable: bool = False) -> Iterator[None]:
    """Convolutions that are built in this block, and their gradients, take their fastest route.

    A `portable` graph will run in another process, so it makes no allowance for this one's oneDNN.
    """
    with contextlib.ExitStack() as stack:
        if not _routing.get():
            stack.callback(_routing.reset, _routing.set(True))
            stack.enter_context(replacing_ops(_PRODUCTS, functools.partial(_routed, portable)))
        yield


def _routed(portable: bool, op: tf.Operation) -> tf.Tensor | None:
    if tf.DeviceSpec.from_string(op.device).device_type not in (None, "CPU"):
        return None
    with tf.name_scope(f"{op.name}_routed/"):  # Not within its name, which an inlined call uses.
        result = None
        if op.outputs[0].dtype == tf.float16:
            replace_its_ops_too()
            return _in_float32(op)
        if op.type == "Conv2D" and not _plain.get():
            replace_its_ops_too()
            result = _as_matrix_products(op)
        if result is None and op.type in onednn.RESTATED and not portable:
            result = onednn.in_fast_form(op)
        return result


def _in_float32(op: tf.Operation) -> tf.Tensor:
    """A GPU adds float16 products up in float32. A CPU would round after each, and slowly."""
    inputs = {
        argument.name: tf.cast(tensor, tf.float32) if tensor.dtype == tf.float16 else tensor
        for argument, tensor in zip(op.op_def.input_arg, op.inputs, strict=True)
    }
    options = {attr.name: op.get_attr(attr.name) for attr in op.op_def.attr if attr.type != "type"}
    return tf.cast(getattr(tf.raw_ops, op.type)(**inputs, **options), tf.float16)


def _as_matrix_products(op: tf.Operation) -> tf.Tensor | None:
    """The batch size has no say, so that a layer takes the same route on any number of towers."""
    (inputs, kernel), outputs, geometry = op.inputs, op.outputs[0], Geometry.of(op.node_def)
    is_ordinary = (
        all(
            shape.is_fully_defined()
            for shape in (inputs.shape[1:], outputs.shape[1:], kernel.shape)
        )
        and inputs.dtype in (tf.float32, tf.float64, tf.bfloat16)
        and geometry.channels_last
        and geometry.dilations == (1, 1)
        and inputs.shape[-1] == kernel.shape[2]  # No groups.
    )
    if not is_ordinary:
        return None
    (rows, columns, channels, filters), size = kernel.shape, (outputs.shape[1], outputs.shape[2])
    (top, _), (left, _) = geometry.margins(inputs.shape[1:3], (rows, columns))
    # In multiply-adds. Narrower vectors slow down arithmetic, but not memory.
    move_cost = 18 if cpu.is_x86_without_avx512() else 30
    if geometry.strides == (1, 1) and (
        tiling := choose_tiling(size, (rows, columns), channels, filters, move_cost)
    ):
        return dft_conv2d(inputs, kernel, tiling, (-top, -left), size)
    if (
        math.prod(size) <= _MOST_PIXELS_FOR_PATCHES
        and min(channels, filters) >= _LEAST_CHANNELS_FOR_PATCHES
    ):
        down, across = geometry.strides
        return patch_conv2d(inputs, kernel, (down, across), (-top, -left), size)
    return None
