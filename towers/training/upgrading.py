"""Gives checkpoints without a probe what later commands hold a run to. It takes the model."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Mapping

from towers.data.source import Dataset
from towers.engine.placement import Placement
from towers.runs.checkpoints import Metadata
from towers.runs.job import Job
from towers.runs.probe import Probe
from towers.training.hooks.validation import Validator


def complete_markers(
    job: Job, dataset: Dataset, resumed: Metadata, last_steps: Mapping[str, int]
) -> None:
    """Thresholds and weights stay as they are. The chief does it alone."""
    if not resumed.number or resumed.record.goal is not None:
        return
    job = dataclasses.replace(job, placement=Placement())
    for marker, state in job.folder.checkpoints.load_all():
        if marker.stage not in job.stages:
            continue
        marker = resumed if marker.number == resumed.number else marker
        marker.probe, record = Probe(job, marker).take(state), marker.record
        if record.validation and not record.calibration:  # It lacks the figure that tells chance.
            scratch = dataclasses.replace(record)
            validator = Validator(job, job.stages[marker.stage], dataset, marker)
            with contextlib.closing(validator):
                validator.run(state, scratch, is_last=False)
            record.validation = scratch.validation | record.validation
        for name, each in marker.stages.items():
            asked = job.stages[name].train_steps if name in job.stages else None
            each.goal = last_steps.get(name) or asked or each.length
        job.folder.checkpoints.write_marker(marker)
