"""Predicts with a stored run on data in memory, and returns arrays."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from towers.data.adapters.from_python import as_source
from towers.data.source import Sample, Source
from towers.errors import UserError
from towers.inference.evaluator import check_predictions
from towers.inference.framing import run_pictures
from towers.inference.outputs import output_arrays
from towers.inference.predicting import TARGETS, check_inputs_suffice
from towers.inference.scoring import restored
from towers.internals.console import log
from towers.runs.job import Job
from towers.runs.readiness import doubts_about, refuse_without_verdicts


class _Filled(Source):
    """What the samples lack of the run's inputs is blank."""

    def __init__(self, source: Source, blanks: Sample) -> None:
        super().__init__([0] * len(source))
        self._source, self._blanks = source, blanks

    def get(self, index: int) -> Sample:
        return self._blanks | self._source.get(index)


def predict_arrays(job: Job, data: Any, checkpoint: str) -> dict[str, np.ndarray]:
    """The model's predictions, and what an export would make of them, with a row a sample."""
    source = as_source(_named(job, data))
    missing = sorted(set(job.facts.inputs) - set(source.get(0)))
    if "image" in missing:
        raise UserError(f"The model takes an 'image', but the data has {list(source.get(0))}.")
    loader = job.loader(_Filled(source, {name: job.facts.blank(name) for name in missing}))
    with restored(job, checkpoint) as (engine, marker):
        refuse_without_verdicts(job, marker)
        for doubt in doubts_about(job, marker):
            log.warning(doubt)
        check_predictions(engine.graph, job.task)
        check_inputs_suffice(engine, loader, sorted(set(missing) - TARGETS), "the given arrays")
        parts = (each.predictions for each in run_pictures(engine, job.task, loader, job.framing))
        arrays = output_arrays(job, job.calibration(marker), parts, with_predictions=True)
    return {
        name: np.char.decode(rows.astype(bytes), errors="replace") if rows.dtype == object else rows
        for name, rows in arrays.items()
    }


def _named(job: Job, data: Any) -> Any:
    """Bare arrays are the run's first input."""
    shape, inputs = (
        job.facts.image_shape,
        [name for name in job.facts.inputs if name not in TARGETS],
    )
    name = "image" if shape else inputs[0]
    if isinstance(data, list) and not any(isinstance(item, Mapping | tuple) for item in data):
        return [{name: item} for item in data]
    if not isinstance(data, np.ndarray):
        return data
    if shape and (data.ndim < 3 or (data.ndim == 3 and data.shape[2] in (1, 3))):
        raise UserError(
            f"An array of shape {data.shape} looks like one image, but predict takes a row a "
            "sample. Pass [image]."
        )
    return {name: data}
