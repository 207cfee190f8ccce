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


class FeatureCache:
    """A step that lacks one of its views is computed in full, to the same result up to rounding."""

    def __init__(self) -> None:
        self._features: dict[int, list[np.ndarray]] = {}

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
        draws = [batches.draw(step) for step in steps]
        indices, keys, views = (np.concatenate(column) for column in zip(*draws, strict=True))
        _, first, uses = np.unique(views, return_index=True, return_counts=True)
        ranked = np.argsort(-uses, kind="stable")[: int(budget_bytes // view_bytes)]
        wanted, rows = first[ranked], len(draws[0].indices)

        def load(number: int) -> Sample:
            chosen = np.resize(wanted[number * rows :][:rows], rows)
            return batches.load(Draw(indices[chosen], keys[chosen], views[chosen]), np.ones(rows))

        with contextlib.closing(prefetched(load, range(-(-len(wanted) // rows)))) as stream:
            for batch in itertools.takewhile(lambda _: not should_stop(), stream):
                features = engine.reusables(batch)
                for row, view in enumerate(batch["view"].tolist()):
                    self._features[view] = [values[row] for values in features]

    def lookup(self, batch: Sample) -> list[np.ndarray]:
        views = batch["view"].tolist() if self._features else []
        if not all(view in self._features for view in views):
            return []
        return [np.stack(rows) for rows in zip(*map(self._features.get, views), strict=True)]
