"""Evaluates a run, gathers what its task wants shown, and writes the page."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from typing import Any

import numpy as np

from towers.config.model_classes import short_name
from towers.data.io import storage
from towers.data.io.writing import write_whole
from towers.data.source import Pool, Source, Subset
from towers.errors import UserError, needing_extra
from towers.inference.evaluator import evaluate_source
from towers.inference.scored_data import data_to_score
from towers.inference.scoring import Scored, scored
from towers.reporting.history import training_curves
from towers.reporting.labels import labels_to_check
from towers.runs.job import Job
from towers.tasks.base import Metrics
from towers.tasks.drawing import as_rgb
from towers.tasks.review import Gallery, Review

_SIGNATURE = b'<meta name="generator" content="towergrad report">'


def report_on_job(
    job: Job, data: Any, split: str | None, checkpoint: str, path: str | os.PathLike[str]
) -> Metrics:
    """`path` is a file or a folder. It is checked first, so that no scoring is wasted."""
    with needing_extra("report", "A report"):
        from towers.reporting.page import render

    path = _free_path(os.path.expanduser(path))
    with scored(job, *data_to_score(job, data, split), checkpoint) as result:
        dataset = dataclasses.replace(result.dataset, class_names=tuple(job.facts.class_names))
        review = job.task.review(result.evaluation.records, result.figures, dataset)
        source, figures = result.source, result.figures
        found = labels_to_check(job, data, result) if job.task.defect_columns else None
        if isinstance(found, str):
            figures = figures | {"notes": [*figures["notes"], found]}
        elif found:
            review, source = _with_gallery(review, source, *found)
        shown = sorted(
            {case.index for each in review.galleries for case in each.cases[: each.pictured]}
        )
        panels = _panels(job, result, source, shown) if shown else {}
    attempts = {name: each.attempt for name, each in result.marker.stages.items() if not each.stale}
    page = render(
        model=short_name(job.settings.model),
        figures=figures,
        review=review,
        history=training_curves(_read(job.folder.log_path), attempts, job.task.key_metric),
        names=source.names,
        panels=panels,
    )
    write_whole(path, page.encode(errors="backslashreplace"))
    return result.figures | {"report": path}


def _with_gallery(
    review: Review, source: Source, gallery: Gallery, own: Source
) -> tuple[Review, Source]:
    """The samples of the gallery's `own` source come after the others."""
    cases = [dataclasses.replace(case, index=len(source) + case.index) for case in gallery.cases]
    galleries = [*review.galleries, dataclasses.replace(gallery, cases=cases)]
    places = [(each, index) for each in (source, own) for index in range(len(each))]
    both = Pool(places, [*source.names, *own.names], [*source.groups, *own.groups])
    return dataclasses.replace(review, galleries=galleries), both


def _free_path(path: str) -> str:
    if path.endswith(("/", os.sep)) or storage.is_folder(path):
        path = os.path.join(path, "report.html")
    if storage.exists(path) and _SIGNATURE not in _read(path, 1024):
        raise UserError(
            f"{path} exists, and is no towergrad report. Give --report another name, so that "
            "nothing is overwritten."
        )
    return path


def _panels(
    job: Job, result: Scored, source: Source, indices: list[int]
) -> dict[int, list[np.ndarray]]:
    """These few are run again, since keeping every sample's prediction may fill the memory."""
    chosen = Subset(source, indices)
    examples = evaluate_source(result.predictor, chosen, range(len(indices))).examples
    return {
        indices[row]: job.task.panels(sample, prediction, result.dataset)
        or ([as_rgb(sample["image"])] if "image" in sample else [])
        for row, (sample, prediction) in examples.items()
    }


def _read(path: str, size: int = -1) -> bytes:
    """Empty if there is no such file to read."""
    with contextlib.suppress(OSError):
        if storage.exists(path):
            with storage.open_file(path) as file:
                return file.read(size)
    return b""
