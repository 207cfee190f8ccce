"""Makes the trainer and the hooks for some steps of a stage, and hands them to the loop."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from typing import TypeVar

from towers.data.source import Dataset
from towers.engine.sessions import TrainEngine
from towers.runs.job import Job
from towers.runs.ledger import Ledger
from towers.stage import Stage
from towers.training.gradient_steps import GradientSteps, Timing
from towers.training.hook import AnyHook
from towers.training.hooks.checkpointing import Checkpointer
from towers.training.hooks.metrics_log import MetricsLog
from towers.training.hooks.profiling import Profiler
from towers.training.hooks.progress_bar import ProgressBar
from towers.training.hooks.tensorboard import TensorBoard
from towers.training.hooks.validation import Validation, Validator
from towers.training.loop import run_steps
from towers.training.signals import StopRequest

_Open = TypeVar("_Open", GradientSteps, Validator, TensorBoard, ProgressBar)


def train_part(
    job: Job,
    dataset: Dataset,
    stage: Stage,
    steps: range,
    *,
    ledger: Ledger,
    metrics: MetricsLog | None,
    own_hooks: Sequence[AnyHook],
    stop: StopRequest,
) -> tuple[Timing, bool]:
    """On one graph. Also returns whether it stopped on request. Only the chief has `metrics`."""
    settings, folder, first = job.settings, job.folder.path, steps.start + 1
    with contextlib.ExitStack() as stack:

        def opened(thing: _Open) -> _Open:
            stack.callback(thing.close)
            return thing

        engine = TrainEngine(plan := job.plan(stage, training=True), ledger.state)
        trainer = opened(GradientSteps(engine, job.batches(dataset.train, plan), steps))
        validator = opened(Validator(job, stage, dataset))
        if not trainer.prepare(settings.feature_cache_gb * 2**30, lambda: bool(stop)):
            return trainer.timing, True
        logs: list[MetricsLog | TensorBoard] = []
        if metrics:
            board = TensorBoard(os.path.join(folder, "tensorboard", stage.name), first)
            logs = [metrics, opened(board)]

        def save() -> None:
            for each in logs:
                each.flush()
            ledger.save(trainer.state(), metrics.lines if metrics else 0, settings.keep_checkpoints)

        remaining = range(steps.start, ledger.last_step)
        hooks: list[AnyHook] = [
            Validation(
                validator, trainer.state, ledger, settings.steps_per_eval, settings.patience
            ),
            *logs,
            *([Profiler(folder, first)] if settings.profile and metrics else []),
            opened(ProgressBar(stage.name, remaining, stage.batch_size, job.task.key_metric)),
            *own_hooks,
            Checkpointer(save, ledger.record, settings.steps_per_checkpoint),
        ]
        stopped = run_steps(trainer, hooks, ledger, steps, stop, settings.steps_per_log)
        return trainer.timing, stopped
