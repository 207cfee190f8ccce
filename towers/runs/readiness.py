"""Whether a run is finished and sound, so that its verdicts may be trusted."""

from __future__ import annotations

from collections.abc import Iterator

from towers.config.fields import refuse_unknown
from towers.config.scopes import names_of
from towers.errors import UserError
from towers.runs.checkpoints import Metadata
from towers.runs.job import Job


def _why_not_ready(job: Job, used: Metadata) -> list[str]:
    """`used` is the checkpoint in question. How far the run has come, only its newest tells."""
    reasons = list(_unfinished(job, job.folder.checkpoints.newest()))
    if used.record.evaluation_failed:
        reasons.append("its loss on the validation data is not finite")
    if doubt := job.task.doubt(used.record.validation):
        reasons.append(f"on the validation data it is little better than chance: {doubt}")
    return reasons


def doubts_about(job: Job, used: Metadata) -> list[str]:
    """Notes for a command that tries the run out, and publishes nothing."""
    return [f"The run is not ready for use, since {why}." for why in _why_not_ready(job, used)]


def refuse_unless_ready(job: Job, used: Metadata) -> None:
    if reasons := _why_not_ready(job, used):
        raise UserError(
            f"{job.folder.path} is not ready to be published, since {'; and '.join(reasons)}. "
            "Train it to a sound end first. To publish it as it is, give towers export --force."
        )


def refuse_without_verdicts(job: Job, used: Metadata) -> None:
    """For weights whose every verdict would be arbitrary."""
    record = used.record
    if record.diverged or record.evaluation_failed:
        raise UserError(
            f"Stage {used.stage} of {job.folder.path} has diverged, so its weights are useless. "
            "Train it again with a lower --learning_rate."
        )
    lacks_threshold = job.task.default_calibration and not record.calibration
    is_arbitrary = job.stages[used.stage].collect or (
        lacks_threshold and job.settings.threshold is None
    )
    if is_arbitrary and not record.is_finished:
        raise UserError(
            f"Stage {used.stage} of {job.folder.path} stopped at step {record.step}, before it "
            "could judge anything. Repeat its train command to finish it."
        )


def _unfinished(job: Job, newest: Metadata) -> Iterator[str]:
    refuse_unknown([newest.stage], job.stages, "stage")
    names, wanted = list(job.stages), {newest.stage}
    if not job.stages[newest.stage].optional:  # An optional stage takes the usual ones' place.
        wanted |= {name for name, stage in job.stages.items() if not stage.optional}
    for name in reversed(names):
        wanted |= set(names_of(job.stages[name].needs) if name in wanted else ())
    inherited = set(newest.inherited) & set(names[: names.index(newest.stage)])
    for name in (name for name in names if name in wanted):
        if (record := newest.stages.get(name)) is None:
            if name not in inherited:
                yield f"stage {name} is not trained"
        elif record.stale:
            yield f"stage {name} is stale: an earlier stage has trained since"
        elif record.diverged:
            yield f"stage {name} diverged"
        elif not record.is_finished:
            yield f"stage {name} stopped at step {record.step} of {record.goal or record.length}"
