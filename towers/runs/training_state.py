"""The one owner of a run's progress: its marker, and the weights between two graphs."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from towers.config.scopes import in_scopes, names_of
from towers.engine.variables import OPTIMIZER, State
from towers.errors import TrainingError, UserError
from towers.internals.console import log
from towers.runs import documents
from towers.runs.checkpoints import Checkpoints, Metadata, StageRecord
from towers.stage import Stage


class TrainingState:
    """Only the chief has `checkpoints` to write to."""

    def __init__(
        self,
        stages: Mapping[str, Stage],
        marker: Metadata,
        state: State,
        checkpoints: Checkpoints | None,
    ) -> None:
        self._stages = stages
        self.marker, self.state, self._checkpoints = marker, state, checkpoints

    @property
    def record(self) -> StageRecord:
        return self.marker.record

    @property
    def has_ended(self) -> bool:
        record = self.record
        return record.step == self.last_step or record.stopped_early or record.diverged

    def record_for(self, stage: str, last_step: int, patience: int | None) -> StageRecord:
        record = self.marker.stages.setdefault(stage, StageRecord(last_step))
        if record.stale:
            log.info(f"Stage {stage} is stale, so it starts again from step 0.")
            record = self.marker.stages[stage] = StageRecord(last_step, attempt=record.attempt + 1)
            own = f"{OPTIMIZER}{stage}/"
            self.state = {name: v for name, v in self.state.items() if not name.startswith(own)}
        record.stopped_early = bool(patience and record.evaluations_since_best >= patience)
        return record

    def end_if_past(self, last_steps: Mapping[str, int]) -> None:
        """A stopped stage that is asked for no further step lacks only its evaluation."""
        record = self.marker.stages.get(self.marker.stage)
        if not (record and record.goal) or record.is_finished or record.stale:
            return
        if record.step >= last_steps.get(self.marker.stage, math.inf):
            record.goal, record.owes_evaluation = record.step, True

    def begin(self, stage: Stage, last_step: int) -> None:
        self._stage, self.last_step = stage, last_step
        if self.marker.stage != stage.name:
            self.marker.stage, self.marker.fallback = stage.name, self.marker.number
        self.record.goal = last_step

    def changes(self, variables: Collection[str]) -> None:
        """Notes what the stage changes. A later one that needs it, or shares these, goes stale."""
        self.record.variables, running = sorted(variables), self.marker.stage
        outdated, names = {running}, list(self._stages)
        for name in names[names.index(running) + 1 :]:
            record = self.marker.stages.get(name)
            shares = record and (record.variables is None or {*record.variables} & {*variables})
            if shares or outdated & set(names_of(self._stages[name].needs)):
                outdated.add(name)
                if record and not record.stale:
                    record.stale = True
                    log.warning(
                        f"Stage {name} is now stale, since {running} changes what it built on."
                    )

    def rate(self) -> float:
        return self._stage.rate_at(self.record.step, self.record.length) * self.record.rate_factor

    def scale_rate(self, factor: float) -> None:
        if not 0 <= factor < math.inf:
            raise UserError(f"scale_rate takes a factor of at least 0, not {factor}.")
        self.record.rate_factor *= float(factor)

    def steer(self, **controls: Any) -> None:
        # As they will be read back, so that a resumed run sees the same.
        given = documents.as_stored(controls, "What step.steer gets")
        if (new := self.record.controls | given) != self.record.controls:
            self.record.controls = new

    def count(self, applied: bool, overflowed: bool) -> None:
        """A step that `overflowed` has lowered the loss scale, and is no sign of divergence."""
        self.record.step += 1
        self.record.skipped += not applied
        self.record.skipped_in_a_row = (
            0 if applied else self.record.skipped_in_a_row + (not overflowed)
        )

    def rank(
        self, value: float, sign: int, *, keeps: bool, waits: bool, patience: int | None
    ) -> None:
        """An evaluation, of which more is better if `sign` is 1. It is the best anyway if `keeps`.

        A tie goes to the later weights, which have trained longer, but is no improvement. While
        the stage `waits`, no evaluation counts against its patience.
        """
        record = self.record
        gain = 1.0 if record.best_value is None else sign * (value - record.best_value)
        is_stalled = gain <= 0 and not waits
        record.evaluations_since_best = record.evaluations_since_best + 1 if is_stalled else 0
        record.stopped_early = bool(patience and record.evaluations_since_best >= patience)
        if gain >= 0 or keeps:
            record.best_value, record.best_step = value, record.step

    def save(self, state: State, log_lines: int, keep: int) -> None:
        self.state, marker, record = state, self.marker, self.record
        # The built-in rules make finite weights of finite gradients, but another may not.
        own = () if isinstance(self._stage.optimizer, str) else record.variables or ()
        if ruined := [name for name in own if not np.isfinite(state[name]).all()]:
            raise TrainingError(
                f"The optimiser has made {ruined[0]} not finite by step {record.step}, so nothing "
                "was saved. Check it for a division by 0, or lower the learning rate."
            )
        if self._checkpoints:
            marker.number, marker.log_lines = self._checkpoints.next_number(), log_lines
            if record.best_step == record.step:
                record.best_checkpoint = marker.number
            if self.has_ended and not record.diverged:
                marker.fallback = marker.number
            self._checkpoints.save(marker, state, keep)


def has_trained(marker: Metadata, stages: Mapping[str, Stage], scope: str) -> bool | None:
    """By a stage that is not stale, or an inherited one that the running stage needs."""
    changed = [record.variables for record in marker.stages.values() if not record.stale]
    if None in changed:
        return None
    if any(in_scopes(name, scope) for names in changed for name in names or ()):
        return True
    needed = {marker.stage}
    for name in reversed(list(stages)):
        needed |= set(names_of(stages[name].needs) if name in needed else ())
    inherited = (needed & set(marker.inherited)) - set(marker.stages)
    return any(stages[name].trains(scope) for name in inherited)
