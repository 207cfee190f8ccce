"""Trains a job's stages in order, from wherever its run has got to."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import signal
import time
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from threadpoolctl import threadpool_limits

from towers.cluster.failures import LOST_PEER, explained
from towers.cluster.hardware import check_hosts_agree
from towers.config.descriptions import name_of
from towers.config.inspection import with_windows
from towers.config.model_classes import short_name
from towers.config.settings import AIMS, PATHS, format_settings, settings_by_stage
from towers.data.adapters.tf_datasets import Stream
from towers.data.feeding.sampler import left_out
from towers.data.geometry.roles import CLASS_MASKS, DEFECT_EXTRAS, PADDING
from towers.data.source import Dataset, Source
from towers.engine.hosts import gather_bytes
from towers.engine.placement import Placement
from towers.engine.sessions import evaluation_weights
from towers.engine.transfers import seconds_to_move
from towers.engine.variables import State, digest
from towers.errors import TrainingError, UnreadableSample, UserError
from towers.internals.console import log
from towers.optim.update import peak_rate
from towers.runs import inputs
from towers.runs.checkpoints import MAX_SKIPS_IN_A_ROW, Metadata, StageRecord
from towers.runs.job import Job
from towers.runs.training_state import TrainingState
from towers.stage import Stage
from towers.training.assembly import train_part
from towers.training.chosen_hooks import HooksLike, made_hooks, restore_hooks
from towers.training.hooks.metrics_log import MetricsLog
from towers.training.hooks.validation import catch_up, recalibrate
from towers.training.own_functions import sketch_functions
from towers.training.signals import Interrupted, stop_on_signals
from towers.training.starting import check_stages, starting_point
from towers.training.trainer import Timing
from towers.training.upgrading import complete_markers
from towers.training.usable_frames import with_limits

_THRESHOLD_AIMS = (*AIMS, "min_area")
_MAY_DIFFER_BY_HOST = (*PATHS, "timeout", "cache_gb", "feature_cache_gb")
_LARGE_SHARE = 0.2  # Of a step, for moving variables.


@dataclasses.dataclass(frozen=True)
class Commands:
    """How the user would type things, for messages."""

    resume: str = "the same towers.train call"
    train_stage: str = 'the same towers.train call with stage="{stage}"'


def train_job(
    job: Job, dataset: Dataset, given_hooks: HooksLike, commands: Commands
) -> dict[str, Any]:
    hooks = made_hooks(given_hooks)
    inputs.announce(dataset)
    job = with_limits(job, dataset.train)
    windowed = with_windows(dataset, job.settings.tile, job.roi, job.settings.cache_gb)
    job = dataclasses.replace(job, unlabelled=windowed.unlabelled)
    lengths = {stage.name: _last_step(stage, windowed.train) for stage in job.running_stages()}
    job = dataclasses.replace(job, features=job.features or job.new_feature_store())
    if job.model.holds_out:
        log.info("  Each training picture also validates, judged by what has not seen its part.")
    elif "val" not in dataset.splits:
        log.info("  No validation split: the run uses its last weights and any default threshold.")
    with (
        explained(job.placement),
        # For what a stage fits with NumPy, whose rounding also follows its threads.
        threadpool_limits(_fixed_threads(job), "blas"),
        _opened(job, dataset, lengths, commands) as (progress, metrics),
        _data_may_vanish(progress, commands),
        stop_on_signals(job.placement.host.count == 1) as stop,
    ):
        restore_hooks(hooks, progress.marker.hooks)
        progress.end_if_past(lengths)
        if progress.marker.stage in job.stages and progress.record.owes_evaluation:
            catch_up(job, dataset, progress, metrics.lines if metrics else 0)
        summaries = {}
        take = functools.partial(
            train_part,
            job,
            dataset,
            windowed.train,
            progress=progress,
            metrics=metrics,
            own_hooks=hooks,
            stop=stop,
        )
        for stage in job.running_stages():
            summaries[stage.name], stopped = _train_stage(
                job, windowed.train, stage, lengths[stage.name], progress, take
            )
            if stopped or progress.record.diverged:
                break
        signals = gather_bytes(job.placement, bytes([stop.signal_number]))
        # A host that leaves takes its server along, perhaps before its last answer is out. So the
        # last exchange carries nothing: whoever gets through it knows that all have the one before.
        with contextlib.suppress(*LOST_PEER):
            gather_bytes(job.placement, b"")
    marker, record, state = progress.marker, progress.record, progress.state
    if record.diverged:
        raise TrainingError(_advice_on_divergence(job, marker, commands))
    if number := max(signals)[0]:
        raise Interrupted(
            f"Stopped by {signal.Signals(number).name} and saved at step {record.step} of "
            f"{marker.stage}. To resume: {commands.resume}",
            number,
        )
    if record.best_step not in (None, record.step):
        best, state = job.folder.checkpoints.load(best=True)
        record = best.record
        log.info(f"Later commands use step {record.step}, the best on validation data.")
    calibration = record.calibration | job.set_by_hand
    for name, value in calibration.items():
        if isinstance(value, float):
            source = calibration.get(f"{name}_source")
            log.info(f"The run's {name} is {value:.4g}{f' ({source})' if source else ''}.")
    job.model.on_trained(evaluation_weights(state))
    return {"model_dir": job.folder.path, "synthetic": dataset.synthetic, "stages": summaries}


def _fixed_threads(job: Job) -> int | None:
    shards, each = job.placement.shards, job.settings.shard_threads
    return shards and (shards * each if each else 1)


@contextlib.contextmanager
def _data_may_vanish(progress: TrainingState, commands: Commands) -> Iterator[None]:
    """Once a run has begun, that is no mistake in the command."""
    try:
        yield
    except UnreadableSample as error:
        if not progress.marker.number:
            raise
        raise TrainingError(
            f"{error}\nThe data could be read when the run began. It is saved at step "
            f"{progress.record.step} of {progress.marker.stage}. Bring the data back, or add "
            f"--skip_bad, and resume: {commands.resume}"
        ) from None


@contextlib.contextmanager
def _opened(
    job: Job, dataset: Dataset, lengths: dict[str, int], commands: Commands
) -> Iterator[tuple[TrainingState, MetricsLog | None]]:
    """The run where it has got to. Its files change only once every check has passed."""
    is_chief, folder = job.placement.host.index == 0, job.folder
    # First of all: hosts that disagree would build different graphs, and never meet.
    check_hosts_agree(job.placement, _shared_settings(job))
    if not folder.has_progress and not job.settings.init_from:
        check_stages(job, Metadata(), commands.train_stage)  # Before a folder is made for nothing.
    # On every host, or the others could pass their time-out while the chief reads.
    seen = folder.seen_with(dataset, job.settings.init_from)
    with folder.locked() if is_chief else contextlib.nullcontext():
        marker, state = starting_point(job, dataset.train)
        check_stages(job, marker, commands.train_stage)
        # Read before the hosts meet, since the chief then rewrites the settings.
        saved = folder.settings().run if marker.number else {}
        if job.placement.host.count > 1:
            start = {"checkpoint": marker.number, "weights (digest)": digest(state)[:16]}
            check_hosts_agree(job.placement, start)
        if saved and any(saved.get(aim) != getattr(job.settings, aim) for aim in _THRESHOLD_AIMS):
            recalibrate(job, dataset, marker)
        metrics = None
        if is_chief:
            complete_markers(job, dataset, marker, lengths)
            text = format_settings(job.settings, job.model.options, job.stages.values())
            folder.describe(job.facts, text, seen)
            folder.keep_roi(job.roi)
            if job.facts.stores_split and not dataset.train.is_stream:
                folder.store_split(dataset)
            if dataset.manifest:
                folder.store_manifest(dataset.manifest)
            metrics = MetricsLog(folder.log_path, marker.log_lines)
            if marker.number:
                folder.checkpoints.point_at(marker.number)
        yield (
            TrainingState(job.stages, marker, state, folder.checkpoints if is_chief else None),
            metrics,
        )


def _train_stage(
    job: Job,
    source: Source,
    stage: Stage,
    last_step: int,
    progress: TrainingState,
    take: Callable[[Stage, range], tuple[Timing, bool]],
) -> tuple[dict[str, Any], bool]:
    """Returns a summary, and whether the run was asked to stop."""
    started, shape = time.perf_counter(), job.facts.image_shape
    record = progress.record_for(stage.name, last_step, job.settings.patience)
    if record.step >= last_step or record.stopped_early:
        advice = "--patience" if record.stopped_early else "--train_steps"
        more = "" if stage.collect else f"A larger {advice} continues it, and a"
        log.info(
            f"Stage {stage.name} ended at step {record.step}, as the run's settings say. "
            f"{more or 'A'} new --model_dir starts afresh."
        )
        # The state has moved on since an earlier stage ended.
        is_latest = stage.name == progress.marker.stage
        return _summary(record) | (_announced_digest(job, progress) if is_latest else {}), False

    progress.begin(stage, last_step)
    if job.features:
        job.features.begin_stage()
    record.functions = record.functions or sketch_functions(job, stage, record.length)
    ours = ("image", PADDING, *CLASS_MASKS, *DEFECT_EXTRAS)
    moved = [name for name in job.moving if name not in ours]
    if moved and (stage.augment or stage.window):
        log.info(f"These have the image's size, and so move with it: {', '.join(moved)}.")
    if job.placement.host.index == 0:
        job.folder.note_versions()
    _announce(stage, record, last_step, shape, job.settings.scale)
    timings = []
    stage = dataclasses.replace(stage, window=None) if stage.collect else stage.for_images(shape)
    for part, steps in stage.parts(record.length, range(record.step, last_step)):
        if stage.window:
            seen = "{}x{} windows".format(*part.window) if part.window else "whole images"
            if count := left_out(source, part).sum():
                seen += f", and leave out the {count} defects without a mask"
            log.info(f"Steps {steps.start + 1} to {steps.stop} see {seen}.")
        timing, stopped = take(part, steps)
        timings.append(timing)
        if stopped or progress.has_ended:
            break
    seconds = sum(timing.seconds for timing in timings) or math.inf
    speed = {
        "images_per_second": sum(timing.steps for timing in timings) * stage.batch_size / seconds,
        "input_wait": sum(timing.waited for timing in timings) / seconds,
        "seconds": time.perf_counter() - started,
    }
    ending = "stopped early at" if record.stopped_early else "reached"
    log.info(
        f"Stage {stage.name} {ending} step {record.step} in {speed['seconds']:.0f} s. Its steps "
        f"alone took {speed['images_per_second']:.1f} images/s, {speed['input_wait']:.0%} of the "
        f"time waiting for input{f', {record.skipped} steps skipped' if record.skipped else ''}."
        + _advice_on_placement(job.placement, progress.state, record, timings)
    )
    return _summary(record) | speed | _announced_digest(job, progress), stopped


def _announced_digest(job: Job, progress: TrainingState) -> dict[str, str]:
    found = digest(progress.state)
    if job.placement.shards:
        log.info(f"Digest of its weights and optimiser state (SHA-256): {found}")
    return {"digest": found}


def _advice_on_placement(
    placement: Placement, state: State, record: StageRecord, timings: list[Timing]
) -> str:
    steps, seconds = sum(each.steps for each in timings), sum(each.seconds for each in timings)
    if placement.device_type != "gpu" or placement.mirrored or not steps:
        return ""
    sizes = [state[name].size for name in record.variables or () if state[name].size]
    share = min(seconds_to_move(placement, sizes) * steps / seconds, 1)
    if share < _LARGE_SHARE:
        return ""
    return (
        f" Moving the variables to the GPUs and back takes about {share:.0%} of a step; "
        "--placement mirrored keeps them there."
    )


def _last_step(stage: Stage, source: Source) -> int:
    if isinstance(source, Stream):
        is_endless = not source.is_whole
        if stage.collect and is_endless:
            raise UserError(f"Stage {stage.name} collects over all the data, so the data must end.")
        if stage.balance or stage.views or stage.sampler:
            raise UserError(
                f"Stage {stage.name} picks its samples, which a streamed tf.data.Dataset does not "
                "allow. Set balance=False and views=0 and leave out any sampler, or give a finite "
                "one that is not random."
            )
        if is_endless and not stage.train_steps:
            raise UserError("The tf.data.Dataset has no known end, so no epochs. Give train_steps.")
    if stage.collect:
        return math.ceil(len(stage.collect.over(source)) / stage.batch_size)
    return stage.length_on(len(source))


def _summary(record: StageRecord) -> dict[str, Any]:
    kept = ("step", "skipped", "stopped_early", "best_step", "validation")
    return {name: getattr(record, name) for name in kept}


def _announce(
    stage: Stage, record: StageRecord, last_step: int, shape: Any, scale: float | None
) -> None:
    size = f" of {shape[0]}x{shape[1]} images" if shape else ""
    size += f" at a scale of {scale:g}" if scale not in (None, 1) else ""
    how = f"{name_of(stage.optimizer)} at {peak_rate(stage, stage.batch_size):.3g}"
    log.info(
        f"Stage {stage.name}: steps {record.step + 1} to {last_step}, global batch "
        f"{stage.batch_size}{size}, {'one pass without gradients' if stage.collect else how}."
    )
    if last_step > record.length:
        log.info(
            f"Its schedule ends at step {record.length}; later steps use the final rate, "
            f"{stage.rate_at(last_step, record.length):.3g}. A new --model_dir gets a new schedule."
        )


def _advice_on_divergence(job: Job, marker: Metadata, commands: Commands) -> str:
    # A flag applies to every stage being run, and the stages before this one are settled.
    is_first = marker.stage == job.running_stages()[0].name
    command = commands.resume if is_first else commands.train_stage.format(stage=marker.stage)
    return (
        f"{MAX_SKIPS_IN_A_ROW} steps in a row of stage {marker.stage} had a loss or a gradient "
        f"that is not finite, the last at step {marker.record.step}, and were skipped. The warning "
        "of the first says where that began. "
        "The next run in this folder drops the stage's unfinished steps and takes them again, so "
        f"add a lower --learning_rate, --clip_norm 1 or --precision float32 to: {command}"
    )


def _shared_settings(job: Job) -> dict[str, Any]:
    settings = dataclasses.asdict(job.settings)
    return {
        **{name: value for name, value in settings.items() if name not in _MAY_DIFFER_BY_HOST},
        "device": job.placement.device_type,  # What `auto` has come to.
        "model": short_name(job.settings.model),
        "model_dir": job.folder.path,
        **{f"option {name}": value for name, value in job.model.options.items()},
        **settings_by_stage(job.stages.values()),
        "data (fingerprint)": job.facts.fingerprint,
        "unlabelled data (fingerprint)": job.facts.unlabelled,
        "roi (checksum)": job.roi and job.roi.checksum,
        "TensorFlow": tf.__version__,
    }
