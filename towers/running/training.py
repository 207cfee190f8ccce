"""Trains a job's stages in order, from wherever its run has got to."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import signal
import time
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from towers.console import log
from towers.data.source import Dataset
from towers.engine import evaluation_weights
from towers.errors import TrainingError
from towers.hosts import gather_bytes
from towers.optimizers import OPTIMIZER
from towers.placement import Placement
from towers.running import inputs
from towers.running.checkpoints import Marker, StageRecord
from towers.running.hardware import check_hosts_agree
from towers.running.hooks import Hook, MetricsLog
from towers.running.job import Job
from towers.running.loading import short_name
from towers.running.loop import Run, StageLoop
from towers.running.settings import PATHS, format_settings, stage_settings
from towers.running.signals import Interrupted, stop_on_signals
from towers.running.starting import check_needs, starting_point
from towers.stage import Stage
from towers.variables import State

_MAY_DIFFER_BY_HOST = (*PATHS, "model", "model_dir", "timeout", "cache_gb", "feature_cache_gb")
_LOST_PEER = (
    tf.errors.DeadlineExceededError,
    tf.errors.UnavailableError,
    tf.errors.AbortedError,
    tf.errors.CancelledError,
)


@dataclasses.dataclass(frozen=True)
class Commands:
    """How the user would type things, for messages."""

    resume: str = "the same towers.train call"
    train_stage: str = 'the same towers.train call with stage="{stage}"'


def train_job(
    job: Job, dataset: Dataset, hooks: Sequence[Hook], commands: Commands
) -> dict[str, Any]:
    is_chief = job.placement.host.index == 0
    inputs.announce(dataset)
    if "val" not in dataset.splits:
        log.info("  No validation split: the run uses its last weights and any default threshold.")
    if not job.folder.has_progress and not job.settings.init_from:
        check_needs(job, Marker(), commands.train_stage)  # Before a folder is made for nothing.
    with job.folder.locked() if is_chief else contextlib.nullcontext(), explained(job.placement):
        marker, state = starting_point(job)
        check_needs(job, marker, commands.train_stage)
        if job.placement.host.count > 1:
            check_hosts_agree(job.placement, _shared_facts(job, marker, state))
        metrics = None
        if is_chief:
            text = format_settings(job.settings, job.model.options, job.stages.values())
            job.folder.describe(job.facts, text)
            metrics = MetricsLog(job.folder.log_path, marker.log_lines)
            if marker.number:
                job.folder.checkpoints.point_at(marker.number)
        with stop_on_signals() as stop:
            run = Run(
                job=job,
                dataset=dataset,
                marker=marker,
                state=state,
                metrics=metrics,
                hooks=hooks,
                stop=stop,
            )
            summaries, stopped = {}, False
            for stage in job.running_stages():
                if not stopped:
                    summaries[stage.name], stopped = _train_stage(run, stage)
            # No host may leave, taking its server along, while another still talks to it.
            signals = gather_bytes(job.placement, bytes([stop.signal_number]))
    if number := max(signals)[0]:
        raise Interrupted(
            f"Stopped by {signal.Signals(number).name} and saved at step "
            f"{marker.stages[marker.stage].step} of {marker.stage}. To resume: {commands.resume}",
            number,
        )
    if marker.stages[marker.stage].best_step not in (None, marker.stages[marker.stage].step):
        run.state = job.folder.checkpoints.load(best=True)[1]
    job.model.on_trained(evaluation_weights(run.state))
    return {"model_dir": job.folder.path, "synthetic": dataset.synthetic, "stages": summaries}


@contextlib.contextmanager
def explained(placement: Placement) -> Iterator[None]:
    """Turn the failures that are no fault of the code into advice."""
    try:
        yield
    except (tf.errors.ResourceExhaustedError, MemoryError):
        raise TrainingError(
            "Out of memory. Raise --accumulate, which takes the same batch in several passes, or "
            "use a smaller --image_size or --batch_size."
        ) from None
    except _LOST_PEER as error:
        other = "host" if placement.host.count > 1 else "tower"
        raise TrainingError(
            f"Another {other} died, never arrived, or kept this one waiting past --timeout "
            f"({placement.host.timeout:g} s): {type(error).__name__}. Start the job again on all "
            "hosts; it resumes from its last checkpoint."
        ) from None


def _train_stage(run: Run, stage: Stage) -> tuple[dict[str, Any], bool]:
    """Returns a summary, and whether the run was asked to stop."""
    started = time.perf_counter()
    samples = len(run.dataset.train)
    last_step = stage.train_steps or math.ceil(stage.epochs * samples / stage.batch_size)
    record = _record_for(run, stage, last_step)
    patience = run.job.settings.patience
    record.stopped_early = bool(patience and record.evaluations_since_best >= patience)
    speed, stopped = {}, False
    if record.step >= last_step or record.stopped_early:
        advice = "--patience" if record.stopped_early else "--train_steps"
        log.info(f"Stage {stage.name} ended at step {record.step}; a larger {advice} continues it.")
    else:
        _begin(run, stage, record, last_step)
        loop = StageLoop(run, stage, last_step)
        speed, stopped = loop.train(), loop.stopped
        speed["seconds"] = time.perf_counter() - started
        ending = "stopped early" if record.stopped_early else "reached"
        log.info(
            f"Stage {stage.name} {ending} step {record.step} in {speed['seconds']:.0f} s: "
            f"{speed['images_per_second']:.1f} images/s, {speed['input_wait']:.0%} of the time "
            f"waiting for input{f', {record.skipped} steps skipped' if record.skipped else ''}."
        )
    kept = ("step", "skipped", "stopped_early", "best_step", "validation")
    return {name: getattr(record, name) for name in kept} | speed, stopped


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
    run.marker.stage = stage.name
    size = f" of {shape[0]}x{shape[1]} images" if shape else ""
    peak = max(stage.rate_at(step, 20) for step in range(20))
    log.info(
        f"Stage {stage.name}: steps {record.step + 1} to {last_step}, global batch "
        f"{stage.batch_size}{size}, {stage.optimizer} at {peak:.3g}."
    )
    if last_step > record.length:
        log.info(f"Its schedule ends at step {record.length}; later steps use the final rate.")
    for later in names[names.index(stage.name) + 1 :]:
        if later in run.marker.stages and not run.marker.stages[later].stale:
            run.marker.stages[later].stale = True
            log.warning(f"Stage {later} is now stale, since {stage.name} changes what it built on.")


def _shared_facts(job: Job, marker: Marker, state: State) -> dict[str, Any]:
    settings = dataclasses.asdict(job.settings)
    return {
        **{name: value for name, value in settings.items() if name not in _MAY_DIFFER_BY_HOST},
        "model": short_name(job.settings.model),
        **{f"option {name}": value for name, value in job.model.options.items()},
        **{
            f"{key} of {name}": value
            for name, stage in job.stages.items()
            for key, value in stage_settings(stage).items()
        },
        "data (fingerprint)": job.facts.fingerprint,
        "checkpoint": marker.number,
        "weights (checksum)": sum(zlib.crc32(value.tobytes()) for value in state.values()),
    }
