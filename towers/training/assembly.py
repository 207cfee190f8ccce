"""Makes the trainer and the hooks for some steps of a stage, and hands them to the loop."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from typing import TypeVar

from towers.config.settings import settings_of_run, stage_settings
from towers.data.source import Dataset, Source
from towers.errors import UnreadableSample
from towers.runs.job import Job
from towers.runs.probe import Probe
from towers.runs.training_state import TrainingState
from towers.stage import Stage
from towers.training.chosen_hooks import states_of
from towers.training.collecting_pass import CollectingPass
from towers.training.gradient_steps import GradientSteps
from towers.training.hook import AnyHook, Start
from towers.training.hooks.checkpointing import Checkpointer
from towers.training.hooks.metrics_log import MetricsLog
from towers.training.hooks.profiling import Profiler
from towers.training.hooks.progress_bar import ProgressBar
from towers.training.hooks.tensorboard import TensorBoard
from towers.training.hooks.validation import Validation, Validator
from towers.training.loop import run_steps
from towers.training.signals import StopRequest
from towers.training.trainer import Timing, Trainer

_Open = TypeVar("_Open", Trainer, Validator, ProgressBar)


def train_part(
    job: Job,
    dataset: Dataset,
    source: Source,
    stage: Stage,
    steps: range,
    *,
    progress: TrainingState,
    metrics: MetricsLog | None,
    own_hooks: Sequence[AnyHook],
    stop: StopRequest,
) -> tuple[Timing, bool]:
    """Trains on `source`, which is the training split or its windows, with one graph.

    Also returns whether it stopped on request. Only the chief has `metrics`.
    """
    settings, folder, first = job.settings, job.folder.path, steps.start + 1
    with contextlib.ExitStack() as stack:

        def opened(thing: _Open) -> _Open:
            stack.callback(thing.close)
            return thing

        trainer = opened(_trainer(job, source, stage, steps, progress))
        progress.changes(trainer.changes)
        validator = opened(Validator(job, stage, dataset, progress.marker))
        if not trainer.prepare(lambda: bool(stop)):
            return trainer.timing, True
        logs: list[MetricsLog | TensorBoard] = []
        if metrics:
            board = TensorBoard(
                os.path.join(folder, "tensorboard", stage.name), first, settings.steps_per_log
            )
            logs = [metrics, board]

        probe = Probe(job, progress.marker)

        def save() -> None:
            job.folder.checkpoints.confirm_lock()
            for each in logs:
                each.flush()
            progress.marker.hooks |= states_of(own_hooks)
            state = trainer.state()
            progress.marker.probe = probe.take(state) if metrics else {}
            progress.save(state, metrics.lines if metrics else 0, settings.keep_checkpoints)

        # A model that holds parts out is validated on all its data, which takes long.
        is_once = job.model.holds_out and not (settings.steps_per_eval or settings.patience)
        every = progress.last_step if stage.collect or is_once else settings.steps_per_eval
        remaining = range(steps.start, progress.last_step)
        hooks: list[AnyHook] = [
            Validation(validator, trainer.state, progress, every, settings.patience),
            *logs,
            *([Profiler(folder, first)] if settings.profile and metrics else []),
            opened(ProgressBar(stage.name, remaining, stage.batch_size, job.task.key_metric)),
            *own_hooks,
            Checkpointer(save, progress.record, settings.steps_per_checkpoint),
        ]
        tables = {name: stage_settings(each) for name, each in job.stages.items()}
        start = Start(
            model_dir=folder,
            stage=stage.name,
            settings=settings_of_run(settings, job.model.options, tables),
            is_chief=metrics is not None,
        )
        try:
            stopped = run_steps(
                trainer, hooks, progress, start, steps, stop, settings.steps_per_log
            )
        except UnreadableSample:
            if progress.record.step > steps.start:
                save()
            raise
        return trainer.timing, stopped


def _trainer(
    job: Job, source: Source, stage: Stage, steps: range, progress: TrainingState
) -> Trainer:
    plan = job.plan(stage, training=not stage.collect, marker=progress.marker)
    if stage.collect:
        loader = job.loader(stage.collect.over(source))
        return CollectingPass(plan, stage.collect, loader, progress.state, steps)
    budget = job.settings.feature_cache_gb * 2**30
    return GradientSteps(plan, job.batches(source, plan), progress, steps, budget)
