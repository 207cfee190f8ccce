"""Which devices there are, and which op goes on which."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from towers.errors import UserError
from towers.internals.tensorflow_names import get_registered_kernels_for_op, untie

DeviceFunction = Callable[[tf.Operation], str]

_VARIABLE_OPS = {"VarHandleOp", "Variable", "VariableV2"}
_OPS_ON_A_VARIABLE = ("ReadVariableOp", "Assign", "Resource", "VarIsInitializedOp")


def assign_to_device(device: str, ps_device: str = "/cpu:0") -> DeviceFunction:
    """A function for `tf.compat.v1.device`: variables go to `ps_device`, other ops to `device`.

    Reads and updates stay with their variable, and an inner device scope wins over `device`.
    """

    def choose(op: tf.Operation) -> str:
        if op.type in _VARIABLE_OPS:
            return ps_device
        if op.type.startswith(_OPS_ON_A_VARIABLE) and op.inputs[0].op.type in _VARIABLE_OPS:
            return op.inputs[0].device
        inner = tf.DeviceSpec.from_string(op.device)
        return tf.DeviceSpec.from_string(device).make_merged_spec(inner).to_string()

    return choose


def with_cpu_fallback(choose: DeviceFunction, cpu: str, moved: set[str]) -> DeviceFunction:
    """Send ops without a GPU kernel to `cpu`, and note their types in `moved`.

    This takes the place of soft placement, which would move them without a word.
    """

    def choose_or_move(op: tf.Operation) -> str:
        device = choose(op)
        if "GPU:" in device.upper() and not has_gpu_kernel(op):
            moved.add(op.type)
            return cpu
        return device

    return choose_or_move


def move_colocated_to_cpu(graph: tf.Graph, cpu: str, moved: set[str]) -> None:
    """An op that TensorFlow ties to another's device never meets a device function.

    So the ties are cut, since every op names its device, and the fallback is applied now.
    """
    for op in graph.get_operations():
        if op.device and op.colocation_groups() != [f"loc:@{op.name}".encode()]:
            untie(op, with_cpu_fallback(lambda tied: tied.device, cpu, moved)(op))


def has_gpu_kernel(op: tf.Operation) -> bool:
    each = _gpu_kernels(op.type)
    names = {name for limits in each for name, _ in limits}
    values = {name: set(tf.nest.flatten(op.get_attr(name))) for name in names}
    return any(all(values[name] <= allowed for name, allowed in limits) for limits in each)


def choose_device_type(wanted: str, towers: int) -> str:
    """Resolve `--device` to "gpu" or "cpu"."""
    gpus = 0 if wanted == "cpu" else len(tf.config.list_physical_devices("GPU"))
    if gpus == 0 and wanted != "gpu":
        return "cpu"
    if gpus == 0:
        raise UserError(
            'TensorFlow sees no GPU. Install its CUDA libraries with pip install ".[cuda]", '
            "or pass --device cpu."
        )
    if gpus < towers:
        raise UserError(
            f"--num_gpus is {towers}, but TensorFlow sees only {gpus}. Pass --num_gpus {gpus}, "
            "which takes the same steps, or --device cpu."
        )
    return "gpu"


@functools.cache
def _gpu_kernels(op_type: str) -> list[list[tuple[str, set[Any]]]]:
    """For each kernel, the attributes that it limits, and the values that it allows."""

    def allowed(values: Any) -> set[Any]:
        return {*map(tf.as_dtype, values.type), *values.s, *values.i, *values.b}

    registered = get_registered_kernels_for_op(op_type).kernel
    if not registered:  # A function call, whose body TensorFlow places.
        return [[]]
    return [
        [(limit.name, allowed(limit.allowed_values.list)) for limit in kernel.constraint]
        for kernel in registered
        if kernel.device_type in ("GPU", "DEFAULT")
    ]
