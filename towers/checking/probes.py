"""Runs one batch under one plan, and records all that should not depend on the tower count."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import tensorflow as tf

from towers.data.io.problems import some
from towers.engine import readings
from towers.engine.graph import Plan, TowerGraph
from towers.engine.sessions import PredictEngine, TrainEngine
from towers.engine.slicing import Batch
from towers.engine.variables import State

GRADIENT, UPDATE = "gradient of ", "update of "

# By the words that are added to their values' names: a plan's batch, and the stage's progress.
Moments = Mapping[str, Callable[[Plan], tuple[Batch, float]]]

_ZERO = "The gradient is zero, so nothing is proved. Give data on which the loss has weight."
_ROUNDING_STEPS = 8  # How many last-place units a handful of float operations may be off.
# Gradients this far below the whole, in units of the last place, may be nothing but rounding.
_NOISE_STEPS = 1000


@dataclass(kw_only=True)
class Reading:
    """`values` are compared. A difference within a value's `slack`, an L2 norm, counts as none."""

    graph: TowerGraph
    values: dict[str, np.ndarray]
    slack: dict[str, float] = field(default_factory=dict)
    negligible: set[str] = field(default_factory=set)  # Gradients that may be zero in truth.
    faults: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def gradients(self) -> State:
        names = (name for name in self.graph.model_variables if GRADIENT + name in self.values)
        return {name: self.values[GRADIENT + name] for name in names}


def take_steps(plan: Plan, state: State, moments: Moments, turn: int = 0) -> Reading:
    """Each starts from `state`. Only the first is taken if nothing changes with time."""
    (_, first), *others = moments.items()
    with TrainEngine(plan, state) as engine:
        reading, graph = _take_step(engine, *first(plan), turn), engine.graph
        changes = plan.stage.sampler or plan.stage.transforms_see_time or graph.progress.consumers()
        for words, moment in others if changes else ():
            engine.restart(state)
            other = _take_step(engine, *moment(plan), turn)
            reading.values |= {name + words: value for name, value in other.values.items()}
            reading.slack |= {name + words: value for name, value in other.slack.items()}
            reading.negligible |= {name + words for name in other.negligible}
            reading.faults += [each for each in other.faults if each != _ZERO]
    return reading


def _take_step(engine: TrainEngine, batch: Batch, progress: float, turn: int) -> Reading:
    graph, variables, plan = engine.graph, engine.graph.variables, engine.graph.plan
    before = variables.read(engine.session, graph.model_variables)
    rate = plan.stage.learning_rate
    ops = graph.turns[turn]
    reads = [readings.TRACE, *(readings.GRADIENT + name for name in ops.gradients)]
    result = engine.step(batch, rate, progress, reads=reads, only_turn=turn)
    while result.overflowed:  # Until float16 has found its loss scale.
        result = engine.step(batch, rate, progress, reads=reads, only_turn=turn)
    gradients = {name: result.tensors[readings.GRADIENT + name] for name in ops.gradients}
    # From the devices: engine.state() takes the frozen variables on trust.
    is_compared = plan.placement.shards or plan.placement.mirrored
    after, *copies = (
        variables.read(engine.session, variables.specs if is_compared else before, home)
        for home in range(len(plan.placement.homes))
    )

    reading = Reading(
        graph=graph, values={f"mean {n}": np.array(v) for n, v in result.losses.items()}
    )
    unit = float(np.finfo(graph.towers[0].dtype.as_numpy_dtype).eps)
    whole = float(np.linalg.norm([norm(gradient) for gradient in gradients.values()]))
    for name, gradient in gradients.items():
        reading.values[GRADIENT + name] = gradient
        if norm(gradient) <= _NOISE_STEPS * unit * whole:
            reading.negligible.add(GRADIENT + name)
    updated = ops.updated
    for name in updated:
        # The change, since a slow moving average hides any error in what it takes in.
        reading.values[UPDATE + name] = after[name] - before[name]
        reading.slack[UPDATE + name] = _ROUNDING_STEPS * unit * norm(after[name])

    if plan.placement.shards:
        reading.values |= {f"new value of {name}": after[name] for name in sorted(ops.written)}
        if graph.random_ops():
            # They may agree here, but not on several hosts, nor after resuming.
            reading.faults.append(
                f"These ops draw numbers that no run can repeat: {some(graph.random_ops())}. "
                "Use towers.layers.dropout or context.random_uniform."
            )

    if not result.applied:
        reading.faults.append(f"The step failed, since {result.failure}")
    elif whole == 0:
        reading.faults.append(_ZERO)
    frozen = [name for name in before if name not in {*gradients, *updated}]
    if changed := _unequal(before, after, frozen):
        reading.faults.append(f"The step changed frozen variables: {some(changed)}.")
    if apart := sorted({name for copy in copies for name in _unequal(after, copy, list(after))}):
        reading.faults.append(f"The towers' copies differ after the step: {some(apart)}.")
    _inspect_devices(reading, result.tensors[readings.TRACE])
    return reading


def predict(plan: Plan, state: State, batch: Batch) -> Reading:
    with PredictEngine(plan) as engine:
        engine.load(state)
        results = engine.predict(batch)
    kinds = {"predictions": "prediction", "sums": "per-sample"}
    values = {
        f"{word} {name}": rows[batch["real"] > 0]
        for kind, word in kinds.items()
        for name, rows in results[kind].items()
    }
    return Reading(graph=engine.graph, values=values)


def errors_between(reference: Reading, other: Reading) -> dict[str, float]:
    """Relative L2 errors. What only one side has, or is not finite, is infinitely wrong."""
    errors = dict.fromkeys([*reference.values, *other.values], float("inf"))
    for name, wanted in reference.values.items():
        found = other.values.get(name)
        if found is None or found.shape != wanted.shape:
            continue
        if wanted.dtype.kind != "f":
            errors[name] = float(np.mean(found != wanted))
        elif np.isfinite(distance := norm(found - wanted)):
            excess = distance - reference.slack.get(name, 0)
            errors[name] = excess / (norm(wanted) or norm(found)) if excess > 0 else 0.0
    return errors


def bits_between(reference: Reading, other: Reading) -> dict[str, float]:
    """As `errors_between`, but above 0 wherever any bit differs."""
    errors = errors_between(replace(reference, slack={}), other)
    shared = [name for name in reference.values if name in other.values]
    unequal = _unequal(reference.values, other.values, shared)
    return errors | {name: max(errors[name], sys.float_info.min) for name in unequal}


def norm(values: np.ndarray) -> float:
    """In the values' own type, which is quick, unless their squares would leave its range."""
    with np.errstate(over="ignore"):
        found = float(np.linalg.norm(flat := np.ravel(values)))
    return found if 1e-12 < found < 1e12 else float(np.linalg.norm(flat.astype(np.float64)))


def _unequal(first: State, second: State, names: list[str]) -> list[str]:
    return [name for name in names if first[name].tobytes() != second[name].tobytes()]


def _inspect_devices(reading: Reading, metadata: tf.compat.v1.RunMetadata) -> None:
    """Where the runtime really put things, as opposed to where the graph asked for them."""
    graph, placement = reading.graph, reading.graph.plan.placement
    devices = {
        node.name: node.device
        for partition in metadata.partition_graphs
        for node in partition.node
        if node.op != "Const"  # Folded constants go wherever they are used.
    }
    astray = [
        name
        for name, spec in graph.variables.specs.items()
        for home, device in enumerate(placement.homes)
        if not devices.get(graph.variables.get(spec, home).op.name, device).endswith(device)
    ]
    if astray:
        reading.faults.append(f"Variables are not where the placement says: {some(astray)}.")
    for tower, device in enumerate(placement.tower_devices):
        ran = [op for op in graph.ops_of(tower) if op.name in devices]
        away = [op for op in ran if not devices[op.name].endswith(device)]
        on_cpu = [op for op in away if devices[op.name].endswith(placement.cpu)]
        if len(away) == len(ran):
            reading.faults.append(f"Nothing of tower {tower} ran on {device}.")
        elif strays := [op.name for op in away if op not in on_cpu]:
            reading.faults.append(
                f"Ops of tower {tower} ran on another tower's device: {some(strays)}. "
                "Remove tf.device from the model."
            )
        if on_cpu:
            types = some(sorted({op.type for op in on_cpu}))
            reading.notes.append(f"These ops run on {placement.cpu}, not on their tower: {types}.")
