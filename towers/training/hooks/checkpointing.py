"""Saves at intervals, at each best evaluation, and when the loop ends."""

import time
from collections.abc import Callable

from towers.runs.checkpoints import StageRecord
from towers.training.hook import Hook, Step

_SECONDS_PER_CHECKPOINT = 120


class Checkpointer(Hook):
    def __init__(self, save: Callable[[], None], record: StageRecord, every: int | None) -> None:
        self._save, self._record, self._every = save, record, every
        self._saved_at, self._saved_step = time.monotonic(), record.step

    def __call__(self, step: Step) -> None:
        is_late = time.monotonic() - self._saved_at > _SECONDS_PER_CHECKPOINT
        is_due = step.step % self._every == 0 if self._every else is_late
        if is_due or self._record.best_step == step.step:
            self.end()

    def end(self) -> None:
        if self._saved_step != self._record.step:
            self._save()
            self._saved_at, self._saved_step = time.monotonic(), self._record.step
