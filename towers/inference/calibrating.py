"""Fits a stored run's threshold on newly labelled pictures, and trains nothing."""

from __future__ import annotations

from typing import Any

import numpy as np

from towers.config.settings import AIMS
from towers.data.source import Source, Subset
from towers.data.splits.drawing import TRAINED, used_parts
from towers.data.splits.leaks import image_keys
from towers.errors import UserError
from towers.inference.evaluator import evaluate_source
from towers.inference.predictor import predictor_for
from towers.inference.scored_data import all_pictures, on_known_groups
from towers.inference.scoring import restored
from towers.internals.plain import plain
from towers.runs.checkpoints import CALIBRATED_ON
from towers.runs.job import Job
from towers.runs.readiness import doubts_about, refuse_without_verdicts
from towers.runs.seen import write_seen
from towers.tasks.base import Arrays, Metrics
from towers.tasks.scores import errors_at, flagged_in, is_usable


def calibrate_job(job: Job, data: Any, checkpoint: str) -> Metrics:
    task, folder = job.task, job.folder
    if "threshold" not in task.default_calibration:
        raise UserError(f"The model of {folder.path} detects no defects, and has no threshold.")
    if job.settings.threshold is not None:
        raise UserError(
            f"{folder.path} has a threshold that was set by hand, which would overrule a fitted "
            "one. First repeat its train command with --threshold none."
        )
    dataset, every = all_pictures(job, data)
    source, notes = _unused(job, every)
    with folder.locked(), restored(job, checkpoint) as (engine, marker):
        refuse_without_verdicts(job, marker)
        evaluation = evaluate_source(predictor_for(job, engine, {}), source)
        records, record, before = evaluation.records, marker.record, job.calibration(marker)
        _refuse_too_few(job, records)
        fitted = plain(task.calibrate(records, job.settings.target_recall))
        # A defect among the good pictures raises the new threshold above itself.
        lower = min(before, fitted, key=lambda each: each["threshold"])
        notes += [*fitted.pop("warnings", ()), *task.warnings_on(records, lower, source.names)]
        scores = evaluation.sampled_scores(task, fitted, job.facts.class_names)
        if not ((has_defects := records["label"].any()) or job.model.learns_from_good_only):
            scores["defective"] = record.scores.get("defective", [])
            notes += _on_lost_defects(scores["defective"], fitted["threshold"], notes)
        # First, so that no test figure can ever come from pictures that set the threshold.
        write_seen(folder.path, folder.seen().with_validation_on(source))
        aim = {name: value for name in AIMS if (value := getattr(job.settings, name))}
        record.set_calibration(fitted | aim | {CALIBRATED_ON: dataset.name})
        record.scores = scores
        folder.checkpoints.write_marker(marker)
    old, new = (
        errors_at(records["label"], flagged_in(records, c["threshold"])) for c in (before, fitted)
    )
    old, new = (each | ({} if has_defects else {"misses": None}) for each in (old, new))
    return {
        "model_dir": folder.path,
        "samples": len(source),
        "defective": int(records["label"].sum()),
        **record.calibration,
        **{name: new[name] for name in ("misses", "false_alarms")},
        "before": {
            "threshold": before["threshold"],
            **{n: old[n] for n in ("misses", "false_alarms")},
        },
        "earlier_thresholds": [each["threshold"] for each in record.earlier_calibrations],
        "notes": [
            *dataset.notes,
            *doubts_about(job, marker),
            *on_known_groups(job, source),
            *notes,
        ],
    }


def _unused(job: Job, source: Source) -> tuple[Source, list[str]]:
    """Without the parts that the run trained on, and those that are to test it."""
    tested = {row.picture for row in job.folder.split() if row.split == "test"}
    is_tested = np.array([bool(key) and key in tested for key in image_keys(source)])
    uses = np.where(is_tested, TRAINED, job.folder.seen().uses_of(source))
    if (is_used := used_parts(source, lambda _: uses, TRAINED)).all():
        raise UserError(
            f"All {len(source)} of these pictures train or test the run, or show parts that do. "
            "Give --data_dir pictures that are new to it."
        )
    note = f"Left out {is_used.sum()} of {len(source)} pictures, whose parts train or test the run."
    return Subset(source, np.flatnonzero(~is_used)), [note] * bool(is_used.any())


def _on_lost_defects(flagged: list[float], threshold: float, notes: list[str]) -> list[str]:
    """Good pictures alone do not show what a threshold misses, but the run's validation does."""
    lost = sum(score < threshold for score in flagged)
    text = (
        f"A threshold of {threshold:.6g} passes {lost} of the {len(flagged)} validation pictures "
        "that the run has flagged."
    )
    if 2 * lost > len(flagged):
        advice = "So it is not stored. Check these pictures' labels, or add defects to them."
        raise UserError("\n".join([f"{text} {advice}", *notes]))
    return [f"Warning: {text}"] * bool(lost)


def _refuse_too_few(job: Job, records: Arrays) -> None:
    labels = records["label"][is_usable(records)]
    lacks = "good" if labels.all() else "defective"
    if labels.all() or (job.settings.target_recall and not labels.any()):
        raise UserError(
            f"None of these {len(records['label'])} pictures is both {lacks} and usable, so the "
            "threshold stays as it is. Add some."
        )
    if not (labels.any() or job.settings.false_alarm_rate or job.model.learns_from_good_only):
        raise UserError(
            "None of these pictures is a usable defect, so they cannot tell which threshold gives "
            "the fewest errors. Add some, or give --false_alarm_rate."
        )
