"""One step's averaged gradients, as arrays."""

from __future__ import annotations

from towers.checking.trial import Trial
from towers.cluster.failures import explained
from towers.data.rows import rows_of
from towers.data.source import Sample
from towers.engine.readings import GRADIENT
from towers.engine.sessions import TrainEngine
from towers.engine.variables import State
from towers.errors import UserError
from towers.internals.console import log


class Gradients(State):
    """By variable name. They include the regularisers, but neither weight decay nor clipping."""

    weights: State  # All of the model's variables, before the step.
    batch: Sample  # The global batch, in which 8-bit images are still bytes.
    losses: dict[str, float]


def gradients_of(trial: Trial, step: int) -> Gradients:
    """`step` counts from 0."""
    if (stage := trial.stage).collect:
        raise UserError(f"Stage {stage.name} collects, and has no gradients. Name another stage.")
    stage = stage.parts(trial.length(stage), range(step, step + 1))[0][0]
    plan, found = trial.job.plan(stage, training=True, marker=trial.marker), Gradients()
    batch, progress = trial.batch(plan, step)
    with explained(plan.placement), TrainEngine(plan, trial.given) as engine:
        graph, rate = engine.graph, stage.rate_at(step, trial.length(stage))
        found.weights = graph.variables.read(engine.session, graph.model_variables)
        reads = [GRADIENT + name for name in graph.reached]
        # Until float16 has found its loss scale.
        while (result := engine.step(batch, rate, progress, reads=reads)).overflowed:
            pass
    if result.failure:
        log.warning(f"Training would skip this step, since {result.failure}")
    found |= {name: result.tensors[GRADIENT + name] for name in graph.reached}
    seen = {name: batch[name] for name in (*plan.inputs, "index")}
    found.batch, found.losses = rows_of(seen, batch["real"] > 0), result.losses
    return found
