"""Trains a job's stages in order, from wherever its run has got to."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import signal
import time
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from towers.console import log
from towers.data.feeding.sampler import left_out
from towers.data.source import Dataset
from towers.engine.hosts import gather_bytes
from towers.engine.sessions import evaluation_weights
from towers.engine.variables import OPTIMIZER, checksum
from towers.errors import TrainingError
from towers.runs import inputs
from towers.runs.checkpoints import MAX_SKIPS_IN_A_ROW, Marker, StageRecord
from towers.runs.failures import LOST_PEER, explained
from towers.runs.hardware import check_hosts_agree
from towers.runs.job import Job
from towers.runs.loading import short_name
from towers.runs.settings import PATHS, format_settings, settings_by_stage
from towers.runs.starting import check_needs, starting_point
from towers.stage import Stage
from towers.training.hook import Hook, MetricsLog
from towers.training.loop import Run, StageLoop
from towers.training.signals import Interrupted, stop_on_signals
from towers.training.validation import recalibrate

_MAY_DIFFER_BY_HOST = (*PATHS, "timeout", "cache_gb", "feature_cache_gb")


@dataclasses.dataclass(frozen=True)
class Commands:
    """How the user would type things, for messages."""

    resume: str = "the same towers.train call"
    train_stage: str = 'the same towers.train call with stage="{stage}"'


def train_job(
    job: Job, dataset: Dataset, hooks: Sequence[Hook], commands: Commands
) -> dict[str, Any]:
    inputs.announce(dataset)
    if "val" not in dataset.splits:
        log.info("  No validation split: the run uses its last weights and any default threshold.")
    with explained(job.placement), _opened(job, dataset, hooks, commands) as run:
        summaries = {}
        for stage in job.running_stages():
            summaries[stage.name], stopped = _train_stage(run, stage)
            if stopped or run.marker.record.diverged:
                break
        signals = gather_bytes(job.placement, bytes([run.stop.signal_number]))
        # A host that leaves takes its server along, perhaps before its last answer is out. So the
        # last exchange carries nothing: whoever gets through it knows that all have the one before.
        with contextlib.suppress(*LOST_PEER):
            gather_bytes(job.placement, b"")
    marker, record = run.marker, run.marker.record
    if record.diverged:
        raise TrainingError(_advice_on_divergence(job, marker, commands))
    if number := max(signals)[0]:
        raise Interrupted(
            f"Stopped by {signal.Signals(number).name} and saved at step {record.step} of "
            f"{marker.stage}. To resume: {commands.resume}",
            number,
        )
    if record.best_step not in (None, record.step):
        best, run.state = job.folder.checkpoints.load(best=True)
        record = best.record
        log.info(f"Later commands use step {record.step}, the best on validation data.")
    for name, value in record.calibration.items():
        if isinstance(value, float):
            log.info(f"The run's {name} is {value:.4g}.")
    job.model.on_trained(evaluation_weights(run.state))
    return {"model_dir": job.folder.path, "synthetic": dataset.synthetic, "stages": summaries}


@contextlib.contextmanager
def _opened(job: Job, dataset: Dataset, hooks: Sequence[Hook], commands: Commands) -> Iterator[Run]:
    """The run where it has got to. Its files change only once every check has passed."""
    is_chief, folder = job.placement.host.index == 0, job.folder
    # First of all: hosts that disagree would build different graphs, and never meet.
    check_hosts_agree(job.placement, _shared_settings(job))
    if not folder.has_progress and not job.settings.init_from:
        check_needs(job, Marker(), commands.train_stage)  # Before a folder is made for nothing.
    with folder.locked() if is_chief else contextlib.nullcontext():
        marker, state = starting_point(job)
        check_needs(job, marker, commands.train_stage)
        # Read before the hosts meet, since the chief then rewrites the settings.
        saved = folder.settings().run if marker.number else {}
        if job.placement.host.count > 1:
            start = {"checkpoint": marker.number, "weights (checksum)": checksum(state)}
            check_hosts_agree(job.placement, start)
        if saved and saved.get("target_recall") != job.settings.target_recall:
            recalibrate(job, dataset, marker)
        metrics = None
        if is_chief:
            text = format_settings(job.settings, job.model.options, job.stages.values())
            folder.describe(job.facts, text, inputs.seen_images(dataset))
            metrics = MetricsLog(folder.log_path, marker.log_lines)
            if marker.number:
                folder.checkpoints.point_at(marker.number)
        with stop_on_signals() as stop:
            yield Run(
                job=job,
                dataset=dataset,
                marker=marker,
                state=state,
                metrics=metrics,
                hooks=hooks,
                stop=stop,
            )


def _train_stage(run: Run, stage: Stage) -> tuple[dict[str, Any], bool]:
    """Returns a summary, and whether the run was asked to stop."""
    started = time.perf_counter()
    samples = len(run.dataset.train)
    last_step = stage.train_steps or math.ceil(stage.epochs * samples / stage.batch_size)
    record = _record_for(run, stage, last_step)
    patience = run.job.settings.patience
    record.stopped_early = bool(patience and record.evaluations_since_best >= patience)
    speed: dict[str, float] = {}
    stopped = False
    if record.step >= last_step or record.stopped_early:
        advice = "--patience" if record.stopped_early else "--train_steps"
        log.info(
            f"Stage {stage.name} ended at step {record.step}, as the run's settings say. A larger "
            f"{advice} continues it, and a new --model_dir starts afresh."
        )
    else:
        _begin(run, stage, record, last_step)
        speed, stopped = _take_steps(run, stage, record, last_step)
        speed["seconds"] = time.perf_counter() - started
        ending = "stopped early at" if record.stopped_early else "reached"
        log.info(
            f"Stage {stage.name} {ending} step {record.step} in {speed['seconds']:.0f} s: "
            f"{speed['images_per_second']:.1f} images/s, {speed['input_wait']:.0%} of the time "
            f"waiting for input{f', {record.skipped} steps skipped' if record.skipped else ''}."
        )
    kept = ("step", "skipped", "stopped_early", "best_step", "validation")
    return {name: getattr(record, name) for name in kept} | speed, stopped


def _take_steps(
    run: Run, stage: Stage, record: StageRecord, last_step: int
) -> tuple[dict[str, float], bool]:
    loops, stage = [], stage.for_images(run.job.facts.image_shape)
    for part, steps in stage.parts(record.length, range(record.step, last_step)):
        if stage.window:
            seen = "{}x{} windows".format(*part.window) if part.window else "whole images"
            if count := left_out(run.dataset.train, part).sum():
                seen += f", and leave out the {count} defects without a mask"
            log.info(f"Steps {steps.start + 1} to {steps.stop} see {seen}.")
        loops.append(StageLoop(run, part, steps, last_step))
        if loops[-1].train():
            break
    seconds = sum(loop.timing.seconds for loop in loops) or math.inf
    speed = {
        "images_per_second": sum(loop.timing.steps for loop in loops) * stage.batch_size / seconds,
        "input_wait": sum(loop.timing.waited for loop in loops) / seconds,
    }
    return speed, loops[-1].stopped


def _record_for(run: Run, stage: Stage, last_step: int) -> StageRecord:
    record = run.marker.stages.setdefault(stage.name, StageRecord(last_step))
    if record.stale:
        log.info(f"Stage {stage.name} is stale, so it starts again from step 0.")
        record = run.marker.stages[stage.name] = StageRecord(last_step, attempt=record.attempt + 1)
        own = f"{OPTIMIZER}{stage.name}/"
        run.state = {name: value for name, value in run.state.items() if not name.startswith(own)}
    return record


def _begin(run: Run, stage: Stage, record: StageRecord, last_step: int) -> None:
    names, shape = list(run.job.stages), run.job.facts.image_shape
    if run.marker.stage != stage.name:
        run.marker.stage, run.marker.fallback = stage.name, run.marker.number
    size = f" of {shape[0]}x{shape[1]} images" if shape else ""
    peak = max(stage.rate_at(step, 20) for step in range(20))
    log.info(
        f"Stage {stage.name}: steps {record.step + 1} to {last_step}, global batch "
        f"{stage.batch_size}{size}, {stage.optimizer} at {peak:.3g}."
    )
    if last_step > record.length:
        log.info(
            f"Its schedule ends at step {record.length}; later steps use the final rate, "
            f"{stage.rate_at(last_step, record.length):.3g}. A new --model_dir gets a new schedule."
        )
    for later in names[names.index(stage.name) + 1 :]:
        if later in run.marker.stages and not run.marker.stages[later].stale:
            run.marker.stages[later].stale = True
            log.warning(f"Stage {later} is now stale, since {stage.name} changes what it built on.")


def _advice_on_divergence(job: Job, marker: Marker, commands: Commands) -> str:
    # A flag applies to every stage being run, and the stages before this one are settled.
    is_first = marker.stage == job.running_stages()[0].name
    command = commands.resume if is_first else commands.train_stage.format(stage=marker.stage)
    return (
        f"{MAX_SKIPS_IN_A_ROW} steps in a row of stage {marker.stage} had a gradient that is not "
        f"finite, the last at step {marker.record.step}, and were skipped. Check the data for NaN. "
        "The next run in this folder drops the stage's unfinished steps and takes them again, so "
        f"add a lower --learning_rate, --clip_norm 1 or --precision float32 to: {command}"
    )


def _shared_settings(job: Job) -> dict[str, Any]:
    settings = dataclasses.asdict(job.settings)
    return {
        **{name: value for name, value in settings.items() if name not in _MAY_DIFFER_BY_HOST},
        "model": short_name(job.settings.model),
        "model_dir": job.folder.path,
        **{f"option {name}": value for name, value in job.model.options.items()},
        **settings_by_stage(job.stages.values()),
        "data (fingerprint)": job.facts.fingerprint,
        "TensorFlow": tf.__version__,
    }
