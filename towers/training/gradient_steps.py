"""The usual trainer: each step draws a batch, and applies the towers' averaged gradients."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection
from dataclasses import dataclass

from towers.console import log
from towers.data.feeding.pipeline import TrainingBatches, prefetched
from towers.engine.hosts import gather_bytes
from towers.engine.sessions import StepResult, TrainEngine
from towers.engine.train_graph import TrainGraph
from towers.training.feature_cache import FeatureCache


@dataclass
class Timing:
    """Sums over steps."""

    steps: int = 0
    seconds: float = 0.0
    waited: float = 0.0  # For input.


class GradientSteps:
    def __init__(self, engine: TrainEngine, batches: TrainingBatches, steps: range) -> None:
        self._engine, self._batches, self._steps = engine, batches, steps
        self._cache, self._stream = FeatureCache(), prefetched(batches, steps)
        self._number, self.timing, self.state = steps.start, Timing(), engine.state
        _announce(engine.graph)

    def prepare(self, cache_bytes: float, should_stop: Callable[[], bool]) -> bool:
        """Caches frozen features. Returns False if any host was asked to stop meanwhile."""
        # Cached features are rounded differently, so a resumed run must cache the same ones as an
        # undisturbed run, and take no step with only a part of them.
        steps, placement = range(self._steps.stop), self._engine.graph.plan.placement
        self._cache.fill(self._engine, self._batches, steps, cache_bytes, should_stop)
        if any(gather_bytes(placement, b"stop" * should_stop())):
            return False
        if len(self._cache):
            log.info(f"Cached the frozen net's features for {len(self._cache)} views.")
        return True

    def step(self, rate: float, progress: float, stop: bool, reads: Collection[str]) -> StepResult:
        if self._number == self._steps.start + 1:  # The first step also optimised the graph.
            self.timing = Timing()
        asked = time.perf_counter()
        batch = next(self._stream)
        self.timing.waited += time.perf_counter() - asked
        reused = self._cache.lookup(batch)
        result = self._engine.step(batch, rate, progress, stop=stop, reused=reused, reads=reads)
        self.timing.seconds += time.perf_counter() - asked
        self.timing.steps += 1
        self._number += 1
        return result

    def close(self) -> None:
        self._stream.close()
        self._engine.session.close()


def _announce(graph: TrainGraph) -> None:
    """All that makes this stage differ from what its settings suggest."""
    slicing, stage = graph.plan.slicing, graph.plan.stage
    towers = slicing.towers * slicing.hosts
    if stage.batch_size < towers * slicing.passes:
        log.warning(
            f"A batch of {stage.batch_size} cannot fill {towers} towers in {slicing.passes} "
            f"pass{'es' * (slicing.passes > 1)}, so it is padded. The result is the same, but "
            "some towers work for nothing: raise --batch_size or lower --num_gpus."
        )
    if slicing.passes > 1 and graph.mixes_samples:
        log.info(
            "Batch statistics are taken per pass, so the result depends on --accumulate, "
            "though not on the number of towers."
        )
    if graph.moved_to_cpu:
        moved = ", ".join(sorted(graph.moved_to_cpu))
        log.warning(f"These ops have no GPU kernel and run on the CPU: {moved}.")
    if unreached := [name for name in graph.trained if name not in graph.gradients]:
        log.info(
            f"The loss does not reach these, so they stay as they are: {', '.join(unreached)}."
        )
    if graph.random_ops():
        log.warning(
            "The model draws from tf.random, as slim.dropout does, so its result depends on the "
            "number of towers and on resuming. Use towers.layers.dropout or context.random_uniform."
        )
    for notice in graph.notices:
        log.info(notice)
