"""Lets a run's losses and hooks steer its batches, at steps that prefetching cannot shift."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Generator

import numpy as np

from towers.data.feeding.pipeline import TrainingBatches, prefetched
from towers.data.source import Sample
from towers.engine.variables import OPTIMIZER, State
from towers.runs.checkpoints import StageRecord
from towers.stage import Stage


class Feedback:
    """A hook's change counts from the next step, and losses from their next renewal."""

    def __init__(
        self, batches: TrainingBatches, stage: Stage, record: StageRecord, state: State
    ) -> None:
        self._batches, self._record, self._every = batches, record, stage.losses_every
        self._names = [f"{OPTIMIZER}{stage.name}/sampler/{x}" for x in ("losses", "shown_losses")]
        batches.start = dataclasses.replace(batches.start, length=record.length)
        self.now = dataclasses.replace(batches.start, controls=record.controls)
        if self._every:
            stored = [state.get(name, self.now.losses) for name in self._names]
            if stored[0].shape != self.now.losses.shape:  # --skip_bad has left samples out.
                stored = [self.now.losses] * 2
            self._losses = stored[0].copy()
            self._show(stored[1])

    def stream(self, steps: range) -> Generator[Sample, None, None]:
        """What was loaded ahead is dropped when the moment changes."""
        step = steps.start
        while step < steps.stop:
            now = self.now = dataclasses.replace(self.now, controls=self._record.controls)
            end = (step // self._every + 1) * self._every if self._every else steps.stop
            load = functools.partial(self._batches, now=now)
            with contextlib.closing(prefetched(load, range(step, min(end, steps.stop)))) as ahead:
                for batch in ahead:
                    yield batch
                    step += 1
                    if self._record.controls is not now.controls:
                        break

    def note(self, losses: np.ndarray | None) -> None:
        """Takes those of the step that has just been computed, and is not counted yet."""
        if not self._every or losses is None:
            return
        step, is_finite = self._record.step, np.isfinite(losses)
        indices = self._batches.draw(step, self.now, whole=True).indices
        self._losses[indices[is_finite]] = losses[is_finite]
        if (step + 1) % self._every == 0:
            self._show(self._losses)

    def state(self) -> State:
        if not self._every:
            return {}
        return dict(zip(self._names, (self._losses.copy(), self.now.losses), strict=True))

    def _show(self, losses: np.ndarray) -> None:
        (shown := losses.copy()).flags.writeable = False
        self.now = dataclasses.replace(self.now, known_losses=shown)
