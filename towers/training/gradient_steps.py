"""The usual trainer: each step draws a batch, and applies the towers' averaged gradients."""

from __future__ import annotations

from collections.abc import Callable, Collection

import numpy as np
import tensorflow as tf

from towers.context import TowerDependence
from towers.data.feeding.own_transforms import ADDS_ALIKE
from towers.data.feeding.pipeline import TrainingBatches
from towers.data.source import Sample
from towers.engine.graph import Plan
from towers.engine.hosts import gather_bytes
from towers.engine.sessions import StepResult, TrainEngine
from towers.engine.train_graph import TrainGraph
from towers.engine.variables import State
from towers.errors import UserError
from towers.internals.console import log
from towers.runs.training_state import TrainingState
from towers.training.feature_cache import FeatureCache
from towers.training.feedback import Feedback
from towers.training.trainer import Trainer


class GradientSteps(Trainer):
    def __init__(
        self,
        plan: Plan,
        batches: TrainingBatches,
        progress: TrainingState,
        steps: range,
        cache_bytes: float,
    ) -> None:
        state = progress.state
        self._feedback = Feedback(batches, plan.stage, progress.record, state)
        super().__init__(self._feedback.stream(steps))
        self._engine, self._cache = TrainEngine(plan, state), FeatureCache(plan.slicing)
        self._batches, self._end, self._cache_bytes = batches, steps.stop, cache_bytes
        graph = self._engine.graph
        self.changes = [name for name in graph.model_variables if name in graph.written]
        _announce(graph)

    def prepare(self, should_stop: Callable[[], bool]) -> bool:
        # Cached features are rounded differently, so a resumed run must cache the same ones as an
        # undisturbed run, and take no step with only a part of them.
        engine, steps = self._engine, range(self._end)
        self._cache.fill(engine, self._batches, steps, self._cache_bytes, should_stop)
        if any(gather_bytes(engine.graph.plan.placement, b"stop" * should_stop())):
            return False
        if len(self._cache):
            log.info(f"Cached the frozen net's features for {len(self._cache)} views.")
        return True

    def _take(
        self, batch: Sample, rate: float, progress: float, stop: bool, reads: Collection[str]
    ) -> StepResult:
        reused = self._cache.lookup(batch)
        if unfit := [n for n, x in self._engine.graph.inputs.items() if not _fits(x, batch.get(n))]:
            raise UserError(f"{ADDS_ALIKE} This step's {unfit[0]!r} is not as the first was.")
        result = self._engine.step(batch, rate, progress, stop=stop, reused=reused, reads=reads)
        self._feedback.note(result.sample_losses)
        return result

    def state(self) -> State:
        return self._engine.state() | self._feedback.state()

    def close(self) -> None:
        super().close()
        self._engine.close()


def _fits(tensor: tf.Tensor, rows: np.ndarray | None) -> bool:
    return rows is not None and tensor.shape[1:] == rows.shape[1:]


def _announce(graph: TrainGraph) -> None:
    """All that makes this stage differ from what its settings suggest."""
    slicing, stage = graph.plan.slicing, graph.plan.stage
    if slicing.shards and stage.batch_size < slicing.shards:
        log.warning(
            f"A batch of {stage.batch_size} cannot fill {slicing.shards} shards, so it is padded "
            "and some work for nothing. Raise --batch_size or lower --shards."
        )
    elif stage.batch_size < slicing.all_towers * slicing.passes:
        log.warning(
            f"A batch of {stage.batch_size} cannot fill {slicing.all_towers} towers in "
            f"{slicing.passes} pass{'es' * (slicing.passes > 1)}, so it is padded. The result is "
            "the same, but some towers work for nothing: raise --batch_size or lower --num_gpus."
        )
    if slicing.passes > 1 and graph.mixes_samples:
        log.info(
            "Batch statistics are taken per pass, so the result depends on --accumulate, "
            "though not on the number of towers."
        )
    if graph.moved_to_cpu:
        moved = ", ".join(sorted(graph.moved_to_cpu))
        log.warning(f"These ops have no GPU kernel and run on the CPU: {moved}.")
    if unreached := [name for name in graph.trained if name not in graph.reached]:
        log.info(
            f"The loss does not reach these, so they stay as they are: {', '.join(unreached)}."
        )
    if graph.random_ops():
        log.warning(
            "The model draws from tf.random, as slim.dropout does, so its result depends on the "
            "number of towers and on resuming. Use towers.layers.dropout or context.random_uniform."
        )
    for notice in graph.notices:
        is_fixed = slicing.shards and isinstance(notice, TowerDependence)
        log.info(
            notice + " Here the shards are the towers, and their number is fixed." * bool(is_fixed)
        )
