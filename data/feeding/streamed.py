"""Training batches from a stream, whose samples are taken as they come."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

import numpy as np

from towers.data.adapters.indexed import IndexedSource
from towers.data.adapters.tf_datasets import Stream
from towers.data.feeding.loader import Loader
from towers.data.feeding.moment import Moment
from towers.data.feeding.pipeline import TrainingBatches
from towers.data.source import Sample
from towers.engine.batch import NO_INDEX
from towers.engine.slicing import PADDING
from towers.errors import UserError

if TYPE_CHECKING:
    from towers.stage import Stage


class StreamedBatches(TrainingBatches):
    """Every host reads the whole global batch and keeps its rows, so slicing changes nothing."""

    def __init__(self, loader: Loader, stage: Stage, *others: Any) -> None:
        super().__init__(loader, stage, *others)
        assert isinstance(loader.source, Stream)
        self._reader = loader.source.reader(stage.batch_size)
        self._last_class = loader.source.labels.max()

    def __call__(self, step: int, now: Moment | None = None) -> Sample:
        elements, rows = self._reader(step), np.maximum(self._positions, 0)
        source = IndexedSource([elements[row] for row in rows])
        if source.labels.max() > self._last_class:
            raise UserError(
                f"The stream gave the label {source.labels.max()}, but its first samples go only "
                f"up to {self._last_class}. Shuffle it, so that those hold every class."
            )
        batch = self._loader.on(source).take(np.arange(len(rows)))
        now = dataclasses.replace(now or self.start, step=step + 1)
        batch = self._finished(batch, self.draw(step), self._positions != PADDING, now)
        return batch | {"index": np.full(len(rows), NO_INDEX)}
