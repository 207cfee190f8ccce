"""Checks a model's stages: the same weights and batches on one device and on the job's towers."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import math
from dataclasses import replace

import numpy as np

from towers.checking.causes import likely_causes
from towers.checking.comparing import (
    NoFloat64,
    Sides,
    as_written,
    compare,
    on_one_device,
)
from towers.checking.probes import Reading, predict, take_steps
from towers.checking.report import Comparison
from towers.checking.slopes import Slopes
from towers.checking.trial import Trial
from towers.data.feeding.pipeline import EvaluationBatches
from towers.engine.graph import Plan, TowerGraph
from towers.engine.sessions import completed
from towers.engine.slicing import Batch
from towers.engine.variables import State
from towers.stage import Stage

_SAMPLES_A_TOWER = 2


class StageChecks:
    """What one stage has shown is not shown again for the next."""

    def __init__(self, trial: Trial, slopes: bool) -> None:
        self._trial, self._job, self._takes_slopes = trial, trial.job, slopes
        self._towers = trial.job.placement.shards or trial.job.placement.towers
        self._even = self._towers * (trial.job.settings.batch_size_per_gpu or _SAMPLES_A_TOWER)
        self._has_split_evenly = False
        self._weights, self._evaluated = State(), dict[bytes, Comparison]()

    def of(self, stage: Stage) -> list[Comparison]:
        state, found = self._telling_weights(stage), []
        turns = [] if stage.collect else sorted(map(stage.each_turn.index, set(stage.each_turn)))
        for turn in turns:
            for each in self._of_turn(stage, turn, state):
                each.stage += f", turn {turn + 1}" if stage.turns else ""
                found.append(each)
        return [*found, self._of_evaluation(stage, state)]

    def _of_turn(self, stage: Stage, turn: int, state: State) -> list[Comparison]:
        sizes = {"even": self._even, "uneven": self._even + 1}
        if self._towers > 2:  # A batch of one sample would leave batch norm nothing to normalise.
            sizes["padded"] = self._towers - 1
        main, last = "uneven" if self._towers > 1 else "even", self._trial.length(stage) - 1
        found: dict[str, Comparison] = {}
        graphs: dict[str, TowerGraph] = {}

        def compared(case: str) -> Sides:
            sized = replace(stage, batch_size=sizes[case] * self._job.settings.accumulate)
            plan = self._job.plan(sized, training=True)
            if case != main and not plan.placement.shards:  # They differ only in their sizes.
                plan = as_written(plan)
            moments = {"": self._half_way}
            for words, step in (
                {"early": min(1, last), "late": last}.items() if case == main else ()
            ):
                moments[f" {words} in the stage"] = functools.partial(self._trial.batch, step=step)
            probe = functools.partial(take_steps, state=state, moments=moments, turn=turn)
            sides = Sides(probe, plan)
            found[case], graphs[case] = compare(case, sides), sides.many.graph
            return sides

        sides = compared(main)
        takes_slopes = self._takes_slopes and found[main].passed
        slopes = [self._slopes(sides, state, turn)] if takes_slopes else []
        del sides  # It holds several copies of the gradients.
        if "padded" in sizes:
            compared("padded")
        # An uneven batch has towers of the even size too, so this mostly helps to tell the cause.
        is_sound = all(each.passed for each in found.values())
        if "even" not in found and not (is_sound and self._has_split_evenly):
            compared("even")
        self._has_split_evenly = True
        passed = [case for case, each in found.items() if each.passed]
        for case, each in found.items():
            _explain(each, graphs[case], passed)
        return [*(found[case] for case in sizes if case in found), *slopes]

    def _half_way(self, plan: Plan) -> tuple[Batch, float]:
        """There a schedule between two losses gives weight to both."""
        return self._trial.batch(plan)[0], 0.5

    def _slopes(self, sides: Sides, state: State, turn: int) -> Comparison:
        plan = sides.plan
        if plan.placement.shards or plan.accumulate > 1:
            placement = replace(plan.placement, shards=None)
            plan = replace(plan, placement=placement, accumulate=1, precision="float32")
            sides = Sides(sides.probe, plan)
        try:
            reading = sides.exact_one
        except NoFloat64:
            reading = sides.one
        with contextlib.closing(
            Slopes(reading.graph, state, *self._half_way(plan), turn)
        ) as slopes:
            return slopes.compare(reading.gradients)

    def _of_evaluation(self, stage: Stage, state: State) -> Comparison:
        def evaluate(plan: Plan) -> Reading:
            batches = EvaluationBatches(self._job.loader(self._trial.source), plan.slicing)
            return predict(plan, state, batches(0))

        plan = self._job.plan(replace(stage, batch_size=self._even + 1))
        sides = Sides(evaluate, replace(plan, accumulate=1))
        values = sorted(sides.one.values.items())
        key = hashlib.sha256(b"".join(name.encode() + rows.tobytes() for name, rows in values))
        key.update(" ".join(op.type for op in sides.one.graph.ops_of()).encode())
        if key.digest() not in self._evaluated:  # Most models evaluate alike in all stages.
            self._evaluated[key.digest()] = each = compare("evaluation", sides)
            _explain(each, sides.many.graph, [])
        return replace(self._evaluated[key.digest()], stage=stage.name)

    def _telling_weights(self, stage: Stage) -> State:
        """A new run's, with noise on the constant ones: a zero gamma hides a whole branch."""
        plan = as_written(on_one_device(self._job.plan(stage, training=True)))
        graph, rng = TowerGraph(plan, training=not stage.collect), np.random.default_rng(plan.seed)
        specs, given = graph.variables.specs, completed(self._trial.given | self._weights, graph)
        for name in (name for name in specs if name not in self._weights):
            value, spec = given[name], specs[name]
            if spec.trainable and value.size and value.min() == value.max():
                spread = 0.1 if value.ndim < 2 else math.prod(spec.shape[:-1]) ** -0.5
                value = value + rng.normal(0, spread, spec.shape)
            elif name in graph.towers[0].updates and not value.any():
                value = abs(rng.normal(0, 0.1, spec.shape))  # Or a teacher would be its student.
            self._weights[name] = np.asarray(value, given[name].dtype)
        return {name: self._weights[name] for name in specs}


def _explain(comparison: Comparison, graph: TowerGraph, passed: list[str]) -> None:
    if comparison.differing and not (comparison.faults or comparison.causes):
        comparison.causes = likely_causes(comparison, graph, passed)
