"""The input pipeline: batches are decoded in parallel, and ahead of their step."""

from __future__ import annotations

import dataclasses
import itertools
import os
import time
from collections import deque
from collections.abc import Callable, Collection, Generator
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

import numpy as np

from towers.data.feeding.augmentation import transformed, transforms_of
from towers.data.feeding.loader import Loader
from towers.data.feeding.moment import Moment
from towers.data.feeding.sampler import Draw, Sampler, mix
from towers.data.geometry.resizing import Size
from towers.data.source import Sample
from towers.engine.slicing import PADDING, Slicing

if TYPE_CHECKING:
    from towers.stage import Stage

_MAX_THREADS = 16
# Small batches travel in bundles, or handing each between threads would cost more than loading it.
_BUNDLE_BYTES, _BUNDLE_SECONDS, _MAX_BUNDLE = 1 << 20, 0.25, 16


class TrainingBatches:
    """This host's rows of each step's global batch. It reads and decodes no others."""

    def __init__(
        self,
        loader: Loader,
        stage: Stage,
        slicing: Slicing,
        seed: int,
        size: Size | None,
        fixed: Collection[str] = (),
    ) -> None:
        """No transform sees the arrays that are named in `fixed`."""
        self._fixed, self._size = fixed, size
        self._sampler = Sampler(loader.source, stage, seed)
        self._loader, self._stage = loader, stage
        self._positions = slicing.positions()
        losses = np.full(len(loader.source), np.nan, np.float32) if stage.losses_every else None
        self.start = Moment(known_losses=losses)  # Before any loss or hook has had a say.

    def __call__(self, step: int, now: Moment | None = None) -> Sample:
        """`step` counts from 0. `now` may be any moment since its controls or losses changed."""
        now = dataclasses.replace(now or self.start, step=step + 1)
        return self.load(self.draw(step, now), self._positions != PADDING, now)

    def draw(self, step: int, now: Moment | None = None, whole: bool = False) -> Draw:
        """Of this host's rows, or of the `whole` global batch."""
        places = np.arange(self._stage.batch_size) if whole else np.maximum(self._positions, 0)
        return self._sampler.draw(
            step, places, dataclasses.replace(now or self.start, step=step + 1)
        )

    def load(self, draw: Draw, real: np.ndarray, now: Moment | None = None) -> Sample:
        return self._finished(self._loader.take(draw.indices), draw, real, now)

    def _finished(self, batch: Sample, draw: Draw, real: np.ndarray, now: Moment | None) -> Sample:
        free = {name: rows for name, rows in batch.items() if name not in self._fixed}
        transforms = transforms_of(self._stage, self._size, now or self.start)
        batch = batch | transformed(free, draw.view_keys, transforms)
        extras = {"key": draw.keys, "view": draw.view_keys, "index": draw.indices}
        return batch | extras | {"real": real.astype(np.float32)}


class EvaluationBatches:
    """Each sample once, in order, unchanged. The last batch is padded."""

    def __init__(self, loader: Loader, slicing: Slicing) -> None:
        self._loader, self._slicing, self._positions = loader, slicing, slicing.positions()

    def __len__(self) -> int:
        return -(-len(self._loader.source) // self._slicing.batch_size)

    def __call__(self, number: int) -> Sample:
        first = number * self._slicing.batch_size
        indices = first + self._positions
        real = (self._positions != PADDING) & (indices < len(self._loader.source))
        indices = np.where(real, indices, first)
        extras = {"key": mix(indices, 0), "index": indices, "real": real.astype(np.float32)}
        return self._loader.take(indices) | extras


def prefetched(load: Callable[[int], Sample], numbers: range) -> Generator[Sample, None, None]:
    """Yield `load(number)` in order, computed ahead on other threads. Close it when done early."""
    if not numbers:
        return
    started = time.perf_counter()
    first = load(numbers[0])
    seconds, size = time.perf_counter() - started, sum(rows.nbytes for rows in first.values())
    threads = min(os.cpu_count() or 1, _MAX_THREADS)
    fitting = int(1 / max(size / _BUNDLE_BYTES, seconds / _BUNDLE_SECONDS))
    bundle = max(min(fitting, _MAX_BUNDLE, len(numbers) // (2 * threads)), 1)
    pool = ThreadPoolExecutor(threads)
    parts = (numbers[start : start + bundle] for start in range(1, len(numbers), bundle))
    started_loads = (pool.submit(lambda part: list(map(load, part)), part) for part in parts)
    try:
        ahead = deque(itertools.islice(started_loads, threads + 1))
        yield first
        while ahead:
            ahead.extend(itertools.islice(started_loads, 1))
            yield from ahead.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
