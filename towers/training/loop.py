"""The training loop of one stage."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass

import tensorflow as tf
from tensorflow.python.client import timeline

from towers.console import log
from towers.data.feeding.augmentation import load_size
from towers.data.feeding.pipeline import TrainingBatches, prefetched
from towers.data.source import Dataset, Sample
from towers.engine.graph import TrainGraph
from towers.engine.hosts import gather_bytes
from towers.engine.sessions import StepResult, TrainEngine
from towers.engine.variables import State
from towers.runs import storage
from towers.runs.checkpoints import Marker
from towers.runs.inputs import make_loader
from towers.runs.job import Job
from towers.stage import Stage
from towers.training.feature_cache import FeatureCache
from towers.training.hook import Hook, MetricsLog, Progress, Step, TensorBoard
from towers.training.signals import StopRequest
from towers.training.validation import Validator

_SECONDS_PER_CHECKPOINT = 120
_PROFILED = range(3, 6)  # Of this command's steps; the first ones are not typical.


@dataclass(kw_only=True)
class Run:
    """What lasts from stage to stage. Only the chief has a `metrics` log, and only it writes."""

    job: Job
    dataset: Dataset
    marker: Marker
    state: State
    metrics: MetricsLog | None
    hooks: Sequence[Hook]
    stop: StopRequest


@dataclass
class Timing:
    """Sums over steps."""

    steps: int = 0
    seconds: float = 0.0
    waited: float = 0.0  # For input.


class StageLoop:
    """Takes `steps`, a part of those up to the stage's `last_step`, on one graph."""

    def __init__(self, run: Run, stage: Stage, steps: range, last_step: int) -> None:
        self._run, self._stage, self._settings = run, stage, run.job.settings
        self._record = run.marker.stages[stage.name]
        self._steps, self._last_step = steps, last_step
        self._steps_per_eval = self._settings.steps_per_eval or -(-last_step // 4)
        self._board: TensorBoard | None = None
        self._saved_at = time.monotonic()
        self.stopped = False  # On request, before the stage's end.
        self.timing = Timing()

    def train(self) -> bool:
        """Returns whether the stage has ended, for whatever reason."""
        run, job, stage, steps = self._run, self._run.job, self._stage, self._steps
        with contextlib.ExitStack() as stack:
            engine = stack.enter_context(TrainEngine(job.plan(stage, training=True), run.state))
            validator = stack.enter_context(contextlib.closing(Validator(job, stage, run.dataset)))
            _announce(engine.graph)
            batches, cache = self._batches(engine), FeatureCache()
            budget = self._settings.feature_cache_gb * 2**30
            # Cached features are rounded differently, so a resumed run must cache the same ones
            # as an undisturbed run, and take no step with only a part of them.
            cache.fill(engine, batches, range(steps.stop), budget, lambda: bool(run.stop))
            if self._any_host_stops():
                self.stopped = True
                return True
            if len(cache):
                log.info(f"Cached the frozen net's features for {len(cache)} views.")
            if run.metrics:
                folder = os.path.join(job.folder.path, "tensorboard", stage.name)
                self._board = TensorBoard(folder, steps.start + 1)
                stack.callback(self._board.close)
            remaining = range(steps.start, self._last_step)
            progress = Progress(stage.name, remaining, stage.batch_size, job.task.key_metric)
            stack.callback(progress.close)
            stream = stack.enter_context(contextlib.closing(prefetched(batches, steps)))

            for number in steps:
                if number == steps.start + 1:  # The first step also optimised the graph.
                    self.timing = Timing()
                asked = time.perf_counter()
                batch = next(stream)
                self.timing.waited += time.perf_counter() - asked
                result = self._step(engine, batch, cache)
                self.timing.seconds += time.perf_counter() - asked
                self.timing.steps += 1
                if self._after_step(result, engine, validator, progress):
                    return True
            # The next part may be stopped, or run out of memory, before its first step.
            run.state = engine.state()
            self._save(finished=False)
        return False

    def _any_host_stops(self) -> bool:
        return any(gather_bytes(self._run.job.placement, b"stop" if self._run.stop else b""))

    def _batches(self, engine: TrainEngine) -> TrainingBatches:
        job, shape = self._run.job, self._run.job.facts.image_shape
        loaded = (*load_size(shape[:2], self._stage), shape[2]) if shape else None
        loader = make_loader(self._run.dataset.train, job.task, loaded, self._settings.cache_gb)
        slicing, size = engine.graph.plan.slicing, shape[:2] if shape else None
        return TrainingBatches(loader, self._stage, slicing, self._settings.seed, size)

    def _step(self, engine: TrainEngine, batch: Sample, cache: FeatureCache) -> StepResult:
        record = self._record
        traced = self._settings.profile and record.step - self._steps.start in _PROFILED
        metadata = tf.compat.v1.RunMetadata() if traced else None
        result = engine.step(
            batch,
            self._stage.rate_at(record.step, record.length),
            min(record.step / record.length, 1.0),
            stop=bool(self._run.stop),
            reused=cache.lookup(batch),
            metadata=metadata,
        )
        record.step += 1
        record.skipped += not result.applied
        record.skipped_in_a_row = 0 if result.applied else record.skipped_in_a_row + 1
        if metadata and self._run.metrics:
            name = f"trace-{self._stage.name}-{record.step}.json"
            path = os.path.join(self._run.job.folder.path, name)
            trace = timeline.Timeline(metadata.step_stats).generate_chrome_trace_format()
            storage.write_text(path, trace)
            log.info(f"Wrote {path}; Perfetto and chrome://tracing open it.")
        return result

    def _after_step(
        self, result: StepResult, engine: TrainEngine, validator: Validator, progress: Hook
    ) -> bool:
        """Evaluate, log and save as due. Returns whether the loop ends."""
        run, record = self._run, self._record
        if not result.applied:
            log.warning(
                f"Skipped step {record.step}: a gradient is not finite ({record.skipped} so far)."
            )
        is_last = record.step == self._last_step
        evaluates = is_last or record.step % self._steps_per_eval == 0
        pictures = validator.run(engine.state(), record, is_last) if evaluates else []
        step = Step(
            stage=self._stage.name,
            step=record.step,
            last_step=self._last_step,
            losses=result.losses,
            learning_rate=self._stage.rate_at(record.step - 1, record.length),
            gradient_norm=result.gradient_norm,
            skipped=not result.applied,
            validation=record.validation if evaluates and record.validation else None,
            pictures=pictures,
        )
        logs = evaluates or step.skipped or record.step % self._settings.steps_per_log == 0
        if logs and run.metrics and self._board:
            run.metrics.write(step, record.attempt)
            self._board.write(step)
        for hook in (progress, *run.hooks):
            run.stop.by_hook |= hook(step) is True

        # Hosts learn of each other's requests through the next step; one alone need not wait.
        self.stopped = result.stop or (bool(run.stop) and run.job.placement.host.count == 1)
        finished = (is_last or record.stopped_early) and not record.diverged
        ends = finished or record.diverged or self.stopped
        if ends or record.best_step == record.step or self._checkpoint_is_due():
            run.state = engine.state()
            self._save(finished)
        return ends

    def _checkpoint_is_due(self) -> bool:
        if every := self._settings.steps_per_checkpoint:
            return self._record.step % every == 0
        return time.monotonic() - self._saved_at > _SECONDS_PER_CHECKPOINT

    def _save(self, finished: bool) -> None:
        run, checkpoints = self._run, self._run.job.folder.checkpoints
        if run.metrics and self._board:
            run.metrics.flush()
            self._board.flush()
            run.marker.number, run.marker.log_lines = checkpoints.next_number(), run.metrics.lines
            if self._record.best_step == self._record.step:
                self._record.best_checkpoint = run.marker.number
            if finished:
                run.marker.fallback = run.marker.number
            checkpoints.save(run.marker, run.state, self._settings.keep_checkpoints)
        self._saved_at = time.monotonic()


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
    if any(op.type.startswith(("Random", "Truncated")) for op in graph.graph.get_operations()):
        log.warning(
            "The model draws from tf.random, as slim.dropout does, so its result depends on the "
            "number of towers and on resuming. Use towers.layers.dropout or context.random_uniform."
        )
    for notice in dict.fromkeys(graph.towers[0].context.notices):
        log.info(notice)
