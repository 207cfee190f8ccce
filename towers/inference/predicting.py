"""Scores image files with a stored run. Only a few batches are in memory at a time."""

from __future__ import annotations

import functools
import logging
import os
import sys
from collections import Counter
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from typing import Any

import numpy as np
from tqdm import tqdm

from towers.config.sizing import misfit_notes
from towers.data.adapters.unlabelled import ImageFile, list_images
from towers.data.feeding.loader import Loader
from towers.data.feeding.pipeline import EvaluationBatches
from towers.data.geometry.resizing import Size
from towers.data.source import Sample, Source
from towers.engine.sessions import PredictEngine
from towers.errors import UserError
from towers.inference.evaluator import check_predictions
from towers.inference.framing import rows_of, run_pictures
from towers.inference.prediction_folder import (
    DEFECTS,
    PREDICTIONS,
    PredictionFolder,
    Row,
    is_earlier_output,
)
from towers.inference.scoring import restored
from towers.internals.console import log
from towers.runs.job import Job
from towers.runs.readiness import doubts_about, refuse_without_verdicts
from towers.tasks.base import Metrics
from towers.tasks.defect.guard.limits import CAUSE, CAUSES

TARGETS = {"label", "mask", "has_mask", "kind", "kind_mask", "ignored", "padding"}
_WRITERS = min(os.cpu_count() or 1, 4)  # Each holds an image at its original size.
_Described = tuple[Row, list[Sequence[Any]]]


class _Images(Source):
    """Targets are blank. So is an unreadable image, which keeps every batch in its shape."""

    def __init__(self, files: Sequence[ImageFile], job: Job) -> None:
        super().__init__([0] * len(files), [file.name for file in files])
        self.files = files
        self.sizes: dict[int, Size] = {}
        self.errors: dict[int, str] = {}
        self._blank = {name: job.facts.blank(name) for name in job.facts.inputs}
        if not job.facts.value_range:  # Then files give bytes, whatever the run was trained on.
            self._blank["image"] = self._blank["image"].astype(np.uint8)

    def get(self, index: int) -> Sample:
        try:
            image = self.files[index].read()
        except UserError as error:
            self.errors[index] = str(error)
            return dict(self._blank)
        self.sizes[index] = image.shape[:2]
        return self._blank | {"image": image}


def predict_job(
    job: Job, paths: Sequence[str | os.PathLike[str]], output_dir: str | None, checkpoint: str
) -> Metrics:
    if job.facts.image_shape is None:
        raise UserError(
            f"The model of {job.folder.path} takes no images, but {list(job.facts.inputs)}. "
            "Give towers.predict arrays, or score them with towers.evaluate(model_dir, data)."
        )
    files = [file for file in list_images(paths, job.facts.decode) if not is_earlier_output(file)]
    if not files:
        raise UserError("Name the images to score: towers predict FILE_OR_FOLDER...")
    folder, images = PredictionFolder(output_dir, files), _Images(files, job)
    loader, failed, counts = job.loader(images), [], Counter[str]()
    with restored(job, checkpoint) as (engine, marker):
        refuse_without_verdicts(job, marker)
        check_predictions(engine.graph, job.task)
        _check_images_suffice(job, engine, loader)
        calibration = job.calibration(marker)
        describe = functools.partial(_describe, job, calibration, images, folder)
        columns = job.task.defect_columns
        with (
            folder.table(PREDICTIONS) as add_row,
            folder.table(DEFECTS, ("file", *columns)) if columns else nullcontext() as add_defect,
            closing(_rows(job, engine, loader, describe)) as rows,
        ):
            for row, defects in rows:
                add_row(row)
                for defect in defects:
                    assert add_defect
                    add_defect({"file": row["file"], **dict(zip(columns, defect, strict=True))})
                if row["error"]:
                    log.warning(row["error"])
                    failed.append({"file": row["file"], "error": row["error"]})
                elif "verdict" in row:
                    counts[str(row["verdict"])] += 1
        notes = [*doubts_about(job, marker), *engine.graph.notices]
    sizes = {images.names[index]: size for index, size in sorted(images.sizes.items())}
    notes += misfit_notes(sizes, job.facts.image_shape[:2], job.framing)
    if job.facts.synthetic:
        notes.append("This run was trained on synthetic data. Train on your own with --data_dir.")
    return {
        "model_dir": job.folder.path,
        "stage": marker.stage,
        "step": marker.record.step,
        "output_dir": folder.path,
        "samples": len(files) - len(failed),
        "verdicts": dict(counts.most_common()),
        **calibration,
        "failed": failed,
        "notes": notes,
    }


def _rows(
    job: Job, engine: PredictEngine, loader: Loader, describe: Callable[[int, Sample], _Described]
) -> Generator[_Described, None, None]:
    shown = sys.stderr.isatty() and log.isEnabledFor(logging.INFO)
    with (
        ThreadPoolExecutor(_WRITERS) as writers,
        tqdm(total=len(loader.source), unit=" images", disable=not shown, leave=False) as bar,
    ):
        for results in run_pictures(engine, job.task, loader, job.framing):
            indices = results.batch["index"].tolist()
            predictions = (rows_of(results.predictions, row) for row in range(len(indices)))
            yield from writers.map(describe, indices, predictions)
            bar.update(len(indices))


def _describe(
    job: Job,
    calibration: Metrics,
    images: _Images,
    folder: PredictionFolder,
    index: int,
    prediction: Sample,
) -> _Described:
    """Write one file's pictures, and return its row and its defects. All rows have one form."""
    task, file, error = job.task, images.files[index], images.errors.get(index)
    if not error and any(v.dtype.kind == "f" and np.isnan(v).any() for v in prediction.values()):
        error = f"{file.path}: the model's output is NaN. Try another --checkpoint or run."
    if not error and (cause := CAUSES[prediction.get(CAUSE, 0)]):
        error = f"{file.path}: the frame is not usable, since {cause}."
    prediction = prediction | task.decide(prediction, calibration)
    cells = task.columns(prediction, calibration, job.facts.class_names)
    mask = task.mask(prediction, images.sizes.get(index, (1, 1)))
    if mask is not None:
        cells |= dict.fromkeys(("mask", "overlay"))
    if mask is not None and not error:
        try:
            image = file.read()  # Again, since a batch of originals may not fit in memory.
        except UserError as reason:
            error = str(reason)
        else:
            overlay = task.overlay(image, prediction, job.facts.palette)
            cells |= folder.add_pictures(file, mask, overlay)
    row = {"file": file.path, **(dict.fromkeys(cells) if error else cells), "error": error}
    return row, [] if error else task.defects(prediction)


def _check_images_suffice(job: Job, engine: PredictEngine, loader: Loader) -> None:
    trained_on = job.facts.inputs["image"]["dtype"]
    if loader.example["image"].dtype != trained_on:
        raise UserError(
            f"The run was trained on {trained_on} images, whose scale files do not tell. Train on "
            "uint8 images to predict on files."
        )
    further = sorted(set(job.facts.inputs) - TARGETS - {"image"})
    check_inputs_suffice(engine, loader, further, "image files")


def check_inputs_suffice(
    engine: PredictEngine, loader: Loader, further: list[str], given: str
) -> None:
    """A further array may be a target or an input. It is an input if predictions follow it."""
    if not further:
        return
    batch = EvaluationBatches(loader, engine.graph.plan.slicing)(0)
    blank, filled = (
        engine.predict(
            batch
            | {
                name: np.full_like(
                    batch[name], b"x" * value if batch[name].dtype == object else value
                )
                for name in further
            }
        )
        for value in (0, 1)
    )
    for name, values in blank["predictions"].items():
        if not np.allclose(values, filled["predictions"][name], equal_nan=True):
            raise UserError(
                f"The prediction {name!r} depends on {further}, which {given} do not hold. "
                "Give towers.predict a dictionary of all the model's inputs."
            )
