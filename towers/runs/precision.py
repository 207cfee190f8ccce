"""Which float inputs keep float32 when activations have fewer digits."""

from __future__ import annotations

from dataclasses import replace

import tensorflow as tf

from towers.engine.batch import ALWAYS_ACTIVATIONS
from towers.engine.graph import Plan, TowerGraph
from towers.engine.placement import Placement
from towers.internals.console import log


def exact_inputs(plan: Plan) -> frozenset[str]:
    """All that may be targets, except those that the model mixes with activations uncast."""
    floats = [name for name, spec in plan.inputs.items() if spec.dtype.is_floating]
    wanted = frozenset(floats) - set(ALWAYS_ACTIVATIONS)
    if tf.as_dtype(plan.precision).size > 2 or not wanted or _builds(plan, wanted):
        return wanted
    exact = frozenset[str]()
    for name in sorted(wanted):
        exact |= {name} if _builds(plan, exact | {name}) else set()
    log.warning(
        f"The model mixes {', '.join(sorted(wanted - exact))} with {plan.precision} tensors, so "
        "that input is rounded to three digits. If it is a target, cast the model's output to "
        "float32 first."
    )
    return exact


def _builds(plan: Plan, exact: frozenset[str]) -> bool:
    plan = replace(plan, exact=exact, placement=Placement(), xla=False)
    try:
        for training in (True, False):
            TowerGraph(plan, training)
    except (TypeError, ValueError, tf.errors.InvalidArgumentError):
        return False
    return True
