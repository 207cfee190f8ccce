"""The input pipeline: batches are decoded in parallel, and ahead of their step."""

from __future__ import annotations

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
        self._fixed = fixed
        self._sampler = Sampler(loader.source, stage, seed)
        self._loader, self._stage = loader, stage
        self._transforms = transforms_of(stage, size)
        self._positions = slicing.positions()

    def __call__(self, step: int) -> Sample:
        return self.load(self.draw(step), real=self._positions != PADDING)

    def draw(self, step: int) -> Draw:
        return self._sampler.draw(step, np.maximum(self._positions, 0))

    def load(self, draw: Draw, real: np.ndarray) -> Sample:
        return self._finished(self._loader.take(draw.indices), draw, real)

    def _finished(self, batch: Sample, draw: Draw, real: np.ndarray) -> Sample:
        free = {name: rows for name, rows in batch.items() if name not in self._fixed}
        batch = batch | transformed(free, draw.view_keys, self._transforms)
        return batch | {"key": draw.keys, "view": draw.view_keys, "real": real.astype(np.float32)}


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
