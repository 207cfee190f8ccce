"""Runs an ONNX model in OpenVINO, with its backbones in bfloat16 if that is asked for.

Those are compiled as a model of their own. Within one model, OpenVINO also rounds some ops that are
marked as precise, and in bfloat16 a distance cancels and 257 equals 256.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from towers.errors import UserError, needing_extra
from towers.internals import cpu

_BEFORE, _ROUNDED, _AFTER = range(3)


@dataclass
class _Part:
    """Its parameters and results, by the names of the values that they carry."""

    takes: dict[str, Any] = field(default_factory=dict)
    gives: dict[str, Any] = field(default_factory=dict)


def load_openvino(in_bfloat16: bool) -> Any:
    if in_bfloat16 and not cpu.has_bfloat16():
        raise UserError(
            "This CPU has no bfloat16 arithmetic, which takes AVX512-BF16 or AMX. Use an export "
            "without --precision."
        )
    os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")  # Importing it would report the use.
    with needing_extra("openvino", "The runtime openvino"):
        import openvino
    return openvino


def compiled(
    content: bytes, rounded: Sequence[str]
) -> Callable[[Mapping[str, np.ndarray]], list[np.ndarray]]:
    """The nodes whose names start with one of `rounded` compute in bfloat16."""
    openvino, lock = load_openvino(bool(rounded)), threading.Lock()
    model, steps = (core := openvino.Core()).read_model(content), []
    outputs = [_name(each.input_value(0)) for each in model.get_results()]
    parts = _cut(model, tuple(rounded), openvino.opset13)
    if rounded and _ROUNDED not in parts:
        raise UserError(
            "A backbone in a loop or a branch cannot be rounded. Leave out --precision."
        )
    for number, part in parts.items():
        own = openvino.Model(list(part.gives.values()), list(part.takes.values()))
        # Also float32 must be asked for, or some CPUs would round.
        hint = {"INFERENCE_PRECISION_HINT": "bf16" if number == _ROUNDED else "f32"}
        steps.append((core.compile_model(own, "CPU", hint), list(part.takes), list(part.gives)))

    def run(inputs: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        values = dict(inputs)
        with lock:  # A model's calls share one request.
            for step, takes, gives in steps:
                values |= zip(gives, step([values[name] for name in takes]).to_tuple(), strict=True)
        return [values[name] for name in outputs]

    return run


def _cut(model: Any, rounded: tuple[str, ...], make: Any) -> dict[int, _Part]:
    """Rewires `model` into parts that run in turn."""
    places = _places(ops := model.get_ordered_ops(), rounded)
    parts = {number: _Part() for number in (_BEFORE, _ROUNDED, _AFTER)}

    def give(value: Any) -> None:
        if value.get_node().get_type_name() != "Parameter":
            maker = parts[places.get(value.get_node().get_name(), _BEFORE)]
            maker.gives[_name(value)] = maker.gives.get(_name(value)) or make.result(value)

    for op in ops:
        if op.get_type_name() == "Result":
            give(op.input_value(0))
            continue
        own = places.get(op.get_name())
        for port in op.inputs():
            source = (value := port.get_source_output()).get_node()
            is_given = source.get_type_name() == "Parameter"
            if own is not None and (is_given or places.get(source.get_name(), own) != own):
                give(value)
                new = make.parameter(value.get_partial_shape(), value.get_element_type())
                port.replace_source_output(parts[own].takes.setdefault(_name(value), new).output(0))
    return {number: part for number, part in parts.items() if part.gives}


def _places(ops: Sequence[Any], rounded: tuple[str, ...]) -> dict[str, int]:
    """The part of each op that depends on an input. What is constant belongs to all."""
    sources = {op.get_name(): [x.get_node().get_name() for x in op.input_values()] for op in ops}
    named = {op.get_name() for op in ops if op.get_friendly_name().startswith(rounded)}
    inner, places = set(named), dict[str, int]()
    for name in reversed(sources):  # Ops between named ones may have any name.
        inner.update(sources[name] if name in inner else ())
    for op in ops:
        known = [places[each] for each in sources[op.get_name()] if each in places]
        if ((name := op.get_name()) in named and known) or max(known, default=_BEFORE) > _BEFORE:
            places[name] = _ROUNDED if name in inner else _AFTER
        elif known or op.get_type_name() == "Parameter":
            places[name] = _BEFORE
    return places


def _name(value: Any) -> str:
    node = value.get_node()
    is_input = node.get_type_name() == "Parameter"
    return str(node.get_friendly_name() if is_input else f"{node.get_name()}:{value.get_index()}")
