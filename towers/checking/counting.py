"""A model's shapes, parameters and FLOPs by scope, counted as it runs on two samples."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from towers.checking.eager import run_eagerly
from towers.checking.trial import Trial
from towers.config.model_classes import short_name
from towers.data.feeding.pipeline import EvaluationBatches
from towers.data.source import Subset
from towers.engine.variables import VariableSpec
from towers.internals.replacing_ops import watching_eager_ops

_SAMPLES = 2  # For a single image, oneDNN may have only slow code.
_PLACES = ("Shape", "Size", "Rank")  # Their results say nothing of values.


@dataclass
class Row:
    scope: str
    shape: tuple[int, ...] | None = None  # Of one sample's result.
    parameters: int = 0  # The trainable ones.
    state: int = 0  # The other numbers that it stores.
    flops: int = 0  # For one sample. A multiplication and its addition count as two.
    stages: list[str] = field(default_factory=list)  # Those that train any of it.


@dataclass(frozen=True)
class Summary:
    model: str
    stage: str
    inputs: dict[str, tuple[int, ...]]
    rows: list[Row]

    @property
    def total(self) -> dict[str, int]:
        names = ("parameters", "state", "flops")
        return {name: sum(getattr(row, name) for row in self.rows) for name in names}

    def as_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self) | {"total": self.total}

    def __str__(self) -> str:
        table = [("scope", "shape", "parameters", "state", "FLOPs", "trained in")]
        for row in (*self.rows, Row("total", **self.total)):  # type: ignore[arg-type]
            counts = (f"{count:,}" for count in (row.parameters, row.state, row.flops))
            table.append((row.scope, _shape(row.shape), *counts, ", ".join(row.stages)))  # type: ignore[arg-type]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = (
            "  ".join(
                f"{cell:{side}{width}}"
                for cell, side, width in zip(row, "<<>>><", widths, strict=True)
            )
            for row in table
        )
        inputs = ", ".join(
            f"{name} {_shape(shape)}" for name, shape in self.inputs.items() if shape
        )
        heading = f"{self.model} after stage {self.stage}, for one sample: {inputs}"
        return "\n".join([heading, *map(str.rstrip, lines)])


def summary_of(trial: Trial, depth: int) -> Summary:
    """Scopes are cut to `depth` levels."""
    job, counter = trial.job, _Counter(trial, depth)
    stage = dataclasses.replace(job.running_stages()[-1], batch_size=_SAMPLES)
    plan = dataclasses.replace(job.plan(stage), has_trained=lambda scope: True)
    source = Subset(trial.source, [0] * _SAMPLES)
    batch = EvaluationBatches(job.loader(source), plan.slicing)(0)
    with watching_eager_ops(counter.op):
        run_eagerly(plan, {}, batch, 1.0, training=False, seen=counter.variable)
    shapes = {name: tuple(spec.shape) for name, spec in plan.inputs.items()}
    return Summary(short_name(job.settings.model), stage.name, shapes, list(counter.rows.values()))


class _Counter:
    """An op belongs to the scope of the variable that was last used on the data."""

    def __init__(self, trial: Trial, depth: int) -> None:
        self._stages, self._depth = trial.job.stages.values(), depth
        self.rows: dict[str, Row] = {}
        self._current: Row | None = None
        self._owners: dict[
            int, tuple[Any, Row]
        ] = {}  # Of variables, and what is made of one alone.

    def variable(self, spec: VariableSpec, value: tf.Tensor) -> None:
        scope = "/".join(spec.name.split("/")[:-1][: self._depth]) or spec.name
        row = self.rows.setdefault(scope, Row(scope))
        self._owners[id(value)] = value, row
        if not spec.trainable:
            row.state += math.prod(spec.shape)
            return
        row.parameters += math.prod(spec.shape)
        own = {each.name for each in self._stages if each.trains(spec.name) and not each.collect}
        row.stages = [each.name for each in self._stages if each.name in {*own, *row.stages}]

    def op(self, kind: str, inputs: Any, attributes: dict[str, Any], outputs: Any) -> None:
        numbers = [x for x in inputs if tf.is_tensor(x) and x.dtype.is_floating and x.shape.rank]
        owners = [self._owners[id(x)][1] for x in numbers if id(x) in self._owners]
        if kind in _PLACES or not (numbers and outputs):
            return
        is_lookup = kind == "GatherV2" and inputs[1].shape[:1] == [_SAMPLES]
        if len(owners) == len(numbers) and not is_lookup:
            self._owners[id(outputs[0])] = outputs[0], owners[0]
        elif owners:
            self._current, shape = owners[0], tuple(outputs[0].shape)
            self._current.shape = shape[1:] if shape[:1] in ((_SAMPLES,), (1,)) else shape
        if flops := _flops(kind, inputs, attributes, outputs[0]):
            row = self._current or self.rows.setdefault("(input)", Row("(input)"))
            row.flops += flops // _SAMPLES


def _flops(kind: str, inputs: Any, attributes: dict[str, Any], output: tf.Tensor) -> int:
    """Only of convolutions and matrix products, and as if they were computed directly."""
    results = math.prod(output.shape)
    if kind in ("Conv2D", "Conv3D", "Conv"):
        return 2 * results * math.prod(inputs[1].shape[:-1])
    if kind == "DepthwiseConv2dNative":
        return 2 * results * math.prod(inputs[1].shape[:2])
    if kind in ("Conv2DBackpropInput", "Conv3DBackpropInputV2"):
        return 2 * math.prod(inputs[2].shape) * math.prod(inputs[1].shape[:-1])
    if "MatMul" in kind:
        is_turned = attributes.get("transpose_a") or attributes.get("adj_x")
        return int(2 * results * inputs[0].shape[-2 if is_turned else -1])
    if kind == "Einsum" and len(inputs) == 2:
        given, _, kept = tf.compat.as_text(attributes["equation"]).partition("->")
        before, _, after = given.partition(",")[0].partition("...")
        shape = inputs[0].shape
        sides = [*zip(before, shape, strict=False), *zip(after[::-1], shape[::-1], strict=False)]
        return 2 * results * math.prod(side for axis, side in sides if axis not in kept)
    return 0


def _shape(shape: tuple[int, ...] | None) -> str:
    return "x".join(map(str, shape or ()))
