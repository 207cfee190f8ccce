"""Compares N towers with one device, and tells rounding from a real difference."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace

import tensorflow as tf

from towers.checking.causes import causes_of_other_bits
from towers.checking.probes import GRADIENT, Reading, bits_between, errors_between
from towers.checking.report import TOLERANCE, Comparison
from towers.data.io.problems import some
from towers.engine.graph import Plan
from towers.errors import UserError
from towers.stage import Stage

# Rounding can flip a ReLU or a max-pool, and so cause errors up to about this. Above it, float64
# acquits nothing, since it may run other code than float32 does.
_LARGEST_FLIP = 0.1


class NoFloat64(Exception):
    pass


class Sides:
    """The readings of one case. Each builds a graph, and so is taken only when it is asked for."""

    def __init__(self, probe: Callable[[Plan], Reading], plan: Plan) -> None:
        self.probe, self.plan = probe, plan

    @functools.cached_property
    def many(self) -> Reading:
        return self.probe(self.plan)

    @functools.cached_property
    def one(self) -> Reading:
        """With a tower's threads and rewrites it mostly rounds alike, and so no ReLU flips."""
        plan = on_one_device(self.plan)
        if not plan.placement.shards:
            alike = replace(plan.placement, cores=self.plan.placement.cores_a_device)
            plan = replace(plan, placement=alike, stage=_stateless(plan.stage))
        return self.probe(plan)

    @functools.cached_property
    def exact_many(self) -> Reading:
        return self._in_float64(self.plan)

    @functools.cached_property
    def exact_one(self) -> Reading:
        return self._in_float64(on_one_device(self.plan))

    def _in_float64(self, plan: Plan) -> Reading:
        try:
            reading = self.probe(replace(as_written(plan), precision="float64"))
        except (TypeError, ValueError, UserError, tf.errors.OpError) as error:
            raise NoFloat64(str(error).strip().partition("\n")[0].rstrip(".")) from error
        for op in reading.graph.ops_of():
            if ("MatMul" in op.type or "Conv" in op.type) and op.outputs[0].dtype == tf.float32:
                raise NoFloat64(f"its {op.type} stays in float32")
        return reading


def on_one_device(plan: Plan) -> Plan:
    # A GPU's optimiser rounds otherwise than the CPU's, so there shards keep to one placement.
    keeps = bool(plan.placement.shards) and plan.placement.device_type == "gpu"
    placement = replace(plan.placement, towers=1, mirrored=plan.placement.mirrored and keeps)
    return replace(plan, placement=placement, xla=False)


def as_written(plan: Plan) -> Plan:
    """Without TensorFlow's rewrites and an optimiser's state, which take longer than one step."""
    placement = replace(plan.placement, optimizes=plan.xla)  # XLA fails without them.
    return replace(plan, stage=_stateless(plan.stage), placement=placement)


def _stateless(stage: Stage) -> Stage:
    return replace(stage, optimizer="sgd", average_decay=0.0)


def compare(case: str, sides: Sides) -> Comparison:
    plan, many, one = sides.plan, sides.many, sides.one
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
        zero |= _settle(comparison, sides, one.negligible & many.negligible)
    if zero:
        names = some(sorted(name.removeprefix(GRADIENT) for name in zero))
        comparison.notes.append(
            f"In stage {plan.stage.name} these gradients are zero up to rounding, as that of a "
            f"bias before a norm is, and so prove nothing: {names}."
        )
    return comparison


def _settle(comparison: Comparison, sides: Sides, zero: set[str]) -> set[str]:
    """Repeats a case that differs in float64. Returns the gradients that are zero."""
    rough = comparison.errors
    try:
        exact_one, exact_many = sides.exact_one, sides.exact_many
    except NoFloat64 as error:
        comparison.errors = rough | dict.fromkeys(zero, 0.0)
        if comparison.differing:
            comparison.notes.append(
                f"The model cannot run in float64 ({error}), so rounding cannot be ruled out. "
                f"In a deep net it may explain errors up to about {_LARGEST_FLIP}."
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
            "The towers agree in float64, but differ in float32 by more than rounding "
            "explains. Look for code that depends on the dtype, or try another --seed."
        )
    elif largest > TOLERANCE:
        comparison.notes.append(
            f"Stage {comparison.stage}, {comparison.case}: the error of {largest:.1e} in "
            f"float32 is rounding, since it falls to {comparison.largest_error:.1e} in float64."
        )
    return zero
