"""slim's `conv2d`, computed in the way that suits the device."""

from __future__ import annotations

import contextlib
import contextvars
import inspect
from collections.abc import Iterator
from typing import Any

import tensorflow as tf
import tf_slim as slim

from towers.layers.dft_conv import dft_conv2d
from towers.layers.dft_plan import Pair, Tiling, choose_tiling

_SLIM_SIGNATURE = inspect.signature(slim.conv2d)
_plain = contextvars.ContextVar("plain_convolutions", default=False)


@contextlib.contextmanager
def plain_convolutions() -> Iterator[None]:
    """Within this block `conv2d` is `slim.conv2d`, as in a graph meant for any device."""
    token = _plain.set(True)
    try:
        yield
    finally:
        _plain.reset(token)


@slim.add_arg_scope
def conv2d(inputs: tf.Tensor, *args: Any, **kwargs: Any) -> tf.Tensor:
    """`slim.conv2d`, with its arguments, variables and argument scopes.

    On a CPU, a stride-1 SAME convolution runs in the frequency domain where that is faster.
    """
    inputs = tf.convert_to_tensor(inputs)
    with slim.arg_scope([slim.conv2d]) as scopes:
        scoped = scopes[slim.arg_scope_func_key(slim.conv2d)]
    call = _SLIM_SIGNATURE.bind(inputs, *args, **(scoped | kwargs))
    call.apply_defaults()
    options = call.arguments
    tiling = _tiling_for(inputs, options)
    if tiling is None:
        return slim.conv2d(inputs, *args, **kwargs)

    def variable(name: str, shape: list[int]) -> tf.Tensor:
        return tf.compat.v1.get_variable(
            name,
            shape,
            inputs.dtype,
            initializer=options[f"{name}_initializer"],
            regularizer=options[f"{name}_regularizer"],
            trainable=options["trainable"],
        )

    filters = options["num_outputs"]
    with tf.compat.v1.variable_scope(options["scope"], "Conv", reuse=options["reuse"]):
        weights = variable("weights", [*tiling.kernel, inputs.shape[-1], filters])
        outputs = dft_conv2d(inputs, weights, tiling)
        if options["normalizer_fn"]:
            outputs = options["normalizer_fn"](outputs, **(options["normalizer_params"] or {}))
        elif options["biases_initializer"]:
            outputs = tf.nn.bias_add(outputs, variable("biases", [filters]))
        return options["activation_fn"](outputs) if options["activation_fn"] else outputs


def _tiling_for(inputs: tf.Tensor, options: dict[str, Any]) -> Tiling | None:
    """How to tile this call, or None to leave it to slim."""
    eligible = (
        not _plain.get()
        and inputs.shape.rank == 4
        and inputs.shape[1:].is_fully_defined()
        and _pair(options["stride"]) == _pair(options["rate"]) == (1, 1)
        and options["padding"].upper() == "SAME"
        and options["data_format"] in (None, "NHWC")
        and not (options["variables_collections"] or options["outputs_collections"])
        and _builds_for_cpu()
    )
    if not eligible:
        return None
    _, height, width, channels = inputs.shape
    kernel = _pair(options["kernel_size"])
    return choose_tiling((height, width), kernel, channels, options["num_outputs"])


def _builds_for_cpu() -> bool:
    # A device scope may be a function, so the only way to read it is to make an op.
    device = tf.DeviceSpec.from_string(tf.constant(0, name="device_probe").device)
    return device.device_type in (None, "CPU")


def _pair(value: Any) -> Pair:
    first, second = (value, value) if not hasattr(value, "__len__") else (value[0], value[-1])
    return int(first), int(second)
