"""Computes a frozen net's features once for each view of each sample, instead of every step."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable

import numpy as np

from towers.data.feeding.pipeline import TrainingBatches, prefetched
from towers.data.feeding.sampler import Draw
from towers.data.source import Sample
from towers.engine.sessions import TrainEngine
from towers.engine.slicing import Slicing

_STEPS_TO_COUNT = 100_000  # More would take long to draw, and show no other views.


class FeatureCache:
    """A step that lacks one of its views is computed in full, to the same result up to rounding.

    With shards the result is the same in every bit, since a view is kept for each seat it takes.
    """

    def __init__(self, slicing: Slicing) -> None:
        self._seats = slicing.seats()
        self._features: dict[tuple[int, int], list[np.ndarray]] = {}

    def __len__(self) -> int:
        return len(self._features)

    def fill(
        self,
        engine: TrainEngine,
        batches: TrainingBatches,
        steps: range,
        budget_bytes: float,
        should_stop: Callable[[], bool],
    ) -> None:
        """Keep the views that `steps` will use most often, as far as the budget goes."""
        if not (steps and (view_bytes := engine.graph.reusable_bytes())):
            return
        draws = [batches.draw(step) for step in steps[:_STEPS_TO_COUNT]]
        indices, keys, views = (np.concatenate(column) for column in zip(*draws, strict=True))
        seats = np.tile(self._seats, len(draws))
        pairs = np.stack([views, seats], 1)
        _, first, uses = np.unique(pairs, axis=0, return_index=True, return_counts=True)
        wanted = first[np.argsort(-uses, kind="stable")[: int(budget_bytes // view_bytes)]]
        if not len(wanted):
            return
        seated = self._seated(wanted, seats[wanted])

        def load(number: int) -> Sample:
            chosen = seated[number]
            draw = Draw(indices[chosen], keys[chosen], views[chosen])
            return batches.load(draw, np.ones(len(chosen)))

        kept = set(map(tuple, pairs[wanted].tolist()))
        with contextlib.closing(prefetched(load, range(len(seated)))) as stream:
            for batch in itertools.takewhile(lambda _: not should_stop(), stream):
                features = engine.reusables(batch)
                for row, key in enumerate(self._keys(batch)):
                    if key in kept:
                        self._features[key] = [values[row] for values in features]

    def lookup(self, batch: Sample) -> list[np.ndarray]:
        keys = self._keys(batch) if self._features else []
        if not all(key in self._features for key in keys):
            return []
        return [np.stack(rows) for rows in zip(*map(self._features.get, keys), strict=True)]

    def _keys(self, batch: Sample) -> list[tuple[int, int]]:
        return list(zip(batch["view"].tolist(), self._seats.tolist(), strict=True))

    def _seated(self, wanted: np.ndarray, seats: np.ndarray) -> np.ndarray:
        """[batches, rows]: each of `wanted` in a row of its seat, and repeats in the gaps."""
        queues = {seat: wanted[seats == seat] for seat in np.unique(seats)}
        count = max(-(-len(queue) // (self._seats == seat).sum()) for seat, queue in queues.items())
        table = np.full((count, len(self._seats)), wanted[0])
        for seat, queue in queues.items():
            rows = self._seats == seat
            table[:, rows] = np.resize(queue, (count, rows.sum()))
        return table
