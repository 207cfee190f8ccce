"""The one owner of a run's progress: its marker, and the weights between two graphs."""

from __future__ import annotations

from collections.abc import Sequence

from towers.console import log
from towers.engine.variables import OPTIMIZER, State
from towers.runs.checkpoints import Checkpoints, Marker, StageRecord
from towers.stage import Stage


class Ledger:
    """Only the chief has `checkpoints` to write to."""

    def __init__(self, marker: Marker, state: State, checkpoints: Checkpoints | None) -> None:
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

    def begin(self, stage: Stage, last_step: int) -> None:
        self._stage, self.last_step = stage, last_step
        if self.marker.stage != stage.name:
            self.marker.stage, self.marker.fallback = stage.name, self.marker.number

    def outdate(self, later: Sequence[Stage]) -> None:
        for stage in later:
            if (record := self.marker.stages.get(stage.name)) and not record.stale:
                record.stale, changer = True, self.marker.stage
                log.warning(
                    f"Stage {stage.name} is now stale, since {changer} changes what it built on."
                )

    def rate(self) -> float:
        return self._stage.rate_at(self.record.step, self.record.length)

    def count(self, applied: bool) -> None:
        self.record.step += 1
        self.record.skipped += not applied
        self.record.skipped_in_a_row = 0 if applied else self.record.skipped_in_a_row + 1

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
        if self._checkpoints:
            marker.number, marker.log_lines = self._checkpoints.next_number(), log_lines
            if record.best_step == record.step:
                record.best_checkpoint = marker.number
            if self.has_ended and not record.diverged:
                marker.fallback = marker.number
            self._checkpoints.save(marker, state, keep)
