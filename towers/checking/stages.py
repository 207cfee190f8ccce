"""Checks one stage: the same weights and batches on one device and on the job's towers."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from towers.checking.causes import causes_of_other_bits, likely_causes
from towers.checking.probes import (
    GRADIENT,
    Reading,
    bits_between,
    errors_between,
    predict,
    take_steps,
)
from towers.checking.report import TOLERANCE, Comparison
from towers.checking.slopes import Slopes
from towers.checking.trial import Trial
from towers.data.feeding.pipeline import EvaluationBatches
from towers.data.io.problems import some
from towers.engine.graph import Plan, TowerGraph
from towers.engine.sessions import completed
from towers.engine.slicing import Batch
from towers.engine.variables import State
from towers.errors import UserError
from towers.stage import Stage

Probe = Callable[[Plan], Reading]

_SAMPLES_A_TOWER = 2
# Rounding can flip a ReLU or a max-pool, and so cause errors up to about this. Above it, float64
# acquits nothing, since it may run other code than float32 does.
_LARGEST_FLIP = 0.1
_LACKS_FLOAT64 = (TypeError, ValueError, UserError, tf.errors.OpError)


class _NoFloat64(Exception):
    pass


def check_stage(trial: Trial, stage: Stage, slopes: bool) -> list[Comparison]:
    job, last = trial.job, trial.length(stage) - 1
    state = _telling_weights(trial, stage)

    def half_way(plan: Plan) -> tuple[Batch, float]:
        """There a schedule between two losses gives weight to both."""
        return trial.batch(plan)[0], 0.5

    def evaluate(plan: Plan) -> Reading:
        return predict(plan, state, EvaluationBatches(job.loader(trial.source), plan.slicing)(0))

    towers = job.placement.shards or job.placement.towers
    even = towers * (job.settings.batch_size_per_gpu or _SAMPLES_A_TOWER)
    sizes = {"even": even}
    if towers > 1:
        sizes["uneven"] = even + 1
    if towers > 2:  # A batch of one sample would leave batch norm nothing to normalise.
        sizes["padded"] = towers - 1

    comparisons: list[Comparison] = []
    turns = [] if stage.collect else sorted(map(stage.each_turn.index, set(stage.each_turn)))
    for turn in turns:
        own: list[Comparison] = []
        for case, size in sizes.items():
            sized = dataclasses.replace(stage, batch_size=size * job.settings.accumulate)
            moments = {"": half_way}
            if size == max(sizes.values()):
                moments[" early in the stage"] = functools.partial(trial.batch, step=min(1, last))
                moments[" late in the stage"] = functools.partial(trial.batch, step=last)
            probe = functools.partial(take_steps, state=state, moments=moments, turn=turn)
            own.append(_compare(case, probe, job.plan(sized, training=True), own))
        if slopes and all(each.passed for each in own):
            plan = job.plan(dataclasses.replace(stage, batch_size=even), training=True)
            own.append(_slopes(plan, state, half_way, turn))
        for each in own:
            each.stage += f", turn {turn + 1}" if stage.turns else ""
        comparisons += own
    plan = job.plan(dataclasses.replace(stage, batch_size=even + 1))
    plan = dataclasses.replace(plan, accumulate=1)
    return [*comparisons, _compare("evaluation", evaluate, plan, comparisons)]


def _slopes(
    plan: Plan, state: State, moment: Callable[[Plan], tuple[Batch, float]], turn: int
) -> Comparison:
    placement = dataclasses.replace(plan.placement, towers=1, mirrored=False, shards=None)
    plan = dataclasses.replace(
        plan, placement=placement, accumulate=1, precision="float32", xla=False
    )
    wide, (batch, progress) = dataclasses.replace(plan, precision="float64"), moment(plan)

    def gradients(plan: Plan) -> Callable[[], State]:
        return functools.cache(lambda: take_steps(plan, state, {"": moment}, turn).gradients)

    def compared(plan: Plan, each: list[Callable[[], State]]) -> Comparison:
        graph = TowerGraph(plan, training=True)
        with contextlib.closing(Slopes(graph, state, batch, progress, turn)) as slopes:
            return slopes.compare(each)

    own = gradients(plan)
    try:
        return compared(wide, [own, gradients(wide)])
    except _LACKS_FLOAT64:
        return compared(plan, [own])


def _telling_weights(trial: Trial, stage: Stage) -> State:
    """A new run's weights, with noise on the constant ones: a zero gamma hides a whole branch."""
    plan = _on_one_device(trial.job.plan(stage, training=True))
    graph, rng = TowerGraph(plan, training=not stage.collect), np.random.default_rng(plan.seed)
    specs, given = graph.variables.specs, completed(trial.given, graph)
    state = {name: given[name] for name in specs}
    for name, spec in specs.items():
        value = state[name]
        if spec.trainable and value.size and value.min() == value.max():
            spread = 0.1 if value.ndim < 2 else math.prod(spec.shape[:-1]) ** -0.5
            value = value + rng.normal(0, spread, spec.shape)
        state[name] = np.asarray(value, state[name].dtype)
    return state


def _on_one_device(plan: Plan) -> Plan:
    # A GPU's optimiser rounds otherwise than the CPU's, so there shards keep to one placement.
    keeps = bool(plan.placement.shards) and plan.placement.device_type == "gpu"
    mirrored = plan.placement.mirrored and keeps
    placement = dataclasses.replace(plan.placement, towers=1, mirrored=mirrored)
    return dataclasses.replace(plan, placement=placement, xla=False)


def _compare(case: str, probe: Probe, plan: Plan, earlier: list[Comparison]) -> Comparison:
    one, many = probe(_on_one_device(plan)), probe(plan)
    comparison = Comparison(
        stage=plan.stage.name,
        case=case,
        batch_size=plan.stage.batch_size,
        errors=errors_between(one, many),
        faults=list(dict.fromkeys(one.faults + many.faults)),
        notes=many.notes,
    )
    if plan.placement.shards:
        comparison.errors, comparison.tolerance = bits_between(one, many), 0.0
        comparison.precision = plan.precision
        if comparison.differing and not comparison.faults:
            comparison.causes = causes_of_other_bits(many.graph)
        return comparison
    zero = {name for name in one.negligible & many.negligible if not comparison.errors[name]}
    if comparison.differing and not comparison.faults:
        zero |= _settle(comparison, probe, plan, one, many)
    if comparison.differing and not comparison.faults:
        passed = [other.case for other in earlier if other.passed]
        comparison.causes = comparison.causes or likely_causes(comparison, many.graph, passed)
    if zero:
        names = some(sorted(name.removeprefix(GRADIENT) for name in zero))
        comparison.notes.append(
            f"In stage {plan.stage.name} these gradients are zero up to rounding, as that of a "
            f"bias before a norm is, and so prove nothing: {names}."
        )
    return comparison


def _settle(
    comparison: Comparison, probe: Probe, plan: Plan, one: Reading, many: Reading
) -> set[str]:
    """Tell rounding from a real difference by repeating in float64. Returns the zero gradients."""
    rough, zero = comparison.errors, one.negligible & many.negligible
    try:
        exact_one = _in_float64(probe, _on_one_device(plan))
        exact_many = _in_float64(probe, plan)
    except _NoFloat64 as error:
        comparison.errors = rough | dict.fromkeys(zero, 0.0)
        if comparison.differing:
            comparison.notes.append(
                f"The model cannot run in float64 ({error}), so rounding cannot be ruled out. In "
                f"a deep net it may explain errors up to about {_LARGEST_FLIP}."
            )
        return zero

    zero = exact_one.negligible & exact_many.negligible
    comparison.errors = errors_between(exact_one, exact_many) | dict.fromkeys(zero, 0.0)
    comparison.precision = "float64"
    if comparison.differing:
        return zero
    rough = {name: error for name, error in rough.items() if name not in zero}
    if (largest := max(rough.values())) > _LARGEST_FLIP:
        comparison.errors, comparison.precision = rough, "float32"
        comparison.causes.append(
            "The towers agree in float64, but differ in float32 by more than rounding explains. "
            "Look for code that depends on the dtype, or try another --seed."
        )
    elif largest > TOLERANCE:
        comparison.notes.append(
            f"Stage {plan.stage.name}, {comparison.case}: the error of {largest:.1e} in float32 "
            f"is rounding, since it falls to {comparison.largest_error:.1e} in float64."
        )
    return zero


def _in_float64(probe: Probe, plan: Plan) -> Reading:
    try:
        reading = probe(dataclasses.replace(plan, precision="float64"))
    except _LACKS_FLOAT64 as error:
        raise _NoFloat64(str(error).strip().partition("\n")[0].rstrip(".")) from error
    for op in reading.graph.ops_of():
        if ("MatMul" in op.type or "Conv" in op.type) and op.outputs[0].dtype == tf.float32:
            raise _NoFloat64(f"its {op.type} stays in float32")
    return reading
