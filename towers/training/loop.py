"""The training loop. It is handed its trainer and its hooks, and builds neither."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import numpy as np

from towers.internals.console import log
from towers.runs.training_state import TrainingState
from towers.training.hook import AnyHook, Hook, Start, Step
from towers.training.signals import StopRequest
from towers.training.trainer import Trainer


def run_steps(
    trainer: Trainer,
    hooks: Sequence[AnyHook],
    progress: TrainingState,
    start: Start,
    steps: range,
    stop: StopRequest,
    steps_per_log: int,
) -> bool:
    """Takes `steps` of the running stage. Returns whether it stopped on request."""
    record, full_hooks = progress.record, [hook for hook in hooks if isinstance(hook, Hook)]
    for each in full_hooks:
        each.begin(start)
    for _ in steps:
        rate, reads = (
            progress.rate(),
            {n for hook in full_hooks for n in hook.reads(record.step + 1)},
        )
        result = trainer.step(rate, min(record.step / record.length, 1.0), bool(stop), reads)
        progress.count(result.applied, result.overflowed)
        if result.overflowed:
            log.info(
                f"Skipped step {record.step} to halve the loss scale, as float16 does at times."
            )
        elif not result.applied:
            log.warning(f"Skipped step {record.step} ({record.skipped} so far): {result.failure}")
        step = Step(
            stage=progress.marker.stage,
            step=record.step,
            last_step=progress.last_step,
            losses=result.losses,
            learning_rate=rate,
            gradient_norm=result.gradient_norm,
            skipped=not result.applied,
            attempt=record.attempt,
            is_logged=not result.applied or record.step % steps_per_log == 0,
            tensors=result.tensors,
            scale_rate=progress.scale_rate,
            steer=progress.steer,
        )
        for hook in hooks:
            answer = hook(step)
            step = answer if isinstance(answer, Step) else step
            stop.by_hook |= answer is True or answer is np.True_
        # Hosts learn of each other's requests through the next step; one alone need not wait.
        stopped = result.stop or (bool(stop) and stop.is_alone)
        if stopped or progress.has_ended:
            break
    with contextlib.ExitStack() as ends:  # One that fails must not keep the last from saving.
        for hook in reversed(full_hooks):
            ends.callback(hook.end)
    return stopped
