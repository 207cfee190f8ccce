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

from towers.config.fields import refuse_unknown
from towers.data.adapters.unlabelled import ImageFile, list_images
from towers.data.io.images import decode_pixels
from towers.data.rows import rows_of
from towers.data.source import Sample, Source
from towers.errors import UserError
from towers.inference.annotating import ANNOTATORS, Annotator, refuse_among_data
from towers.inference.prediction_folder import (
    DEFECTS,
    PREDICTIONS,
    TO_LABEL,
    PredictionFolder,
    Row,
    is_earlier_output,
)
from towers.inference.predictor import Predictor, predictor_for
from towers.inference.scoring import restored
from towers.internals.console import log
from towers.runs.job import Job
from towers.runs.readiness import doubts_about, refuse_without_verdicts
from towers.tasks.base import Metrics
from towers.tasks.defect.guard.limits import CAUSE, CAUSES

_WRITERS = min(os.cpu_count() or 1, 4)  # Each holds an image at its original size.
_RANKED = ("file", "score", "verdict")
_Described = tuple[Row, list[Row]]


class _Images(Source):
    """An unreadable image is blank, which keeps every batch in its shape."""

    def __init__(self, files: Sequence[ImageFile], blank: np.ndarray) -> None:
        super().__init__([0] * len(files), [file.name for file in files])
        self.files, self._blank, self.errors = files, blank, dict[int, str]()

    def get(self, index: int) -> Sample:
        try:
            return {"image": self.files[index].read()}
        except UserError as error:
            self.errors[index] = str(error)
            return {"image": self._blank}


def predict_job(
    job: Job,
    paths: Sequence[str | os.PathLike[str]],
    output_dir: str | None,
    checkpoint: str,
    annotations: str | None = None,
) -> Metrics:
    if job.facts.image_shape is None:
        raise UserError(
            f"The model of {job.folder.path} takes no images, but {list(job.facts.inputs)}. "
            "Give towers.predict arrays, or score them with towers.evaluate(model_dir, data)."
        )
    blank, scale = job.facts.inputs["image"].blank(), job.facts.pixel_scale
    if blank.dtype != np.uint8 and not scale.value_range:
        raise UserError(
            f"The run was trained on {blank.dtype} images, whose scale files do not tell. Train on "
            "uint8 images to predict on files."
        )
    stored_white = job.facts.conventions.stored_white
    listed = list_images(paths, lambda file: scale.checked(decode_pixels(file, stored_white)))
    files = [file for file in listed if not is_earlier_output(file)]
    if not files:
        raise UserError("Name the images to score: towers predict FILE_OR_FOLDER...")
    folder, images = PredictionFolder(output_dir, files), _Images(files, blank)
    annotator = _annotator(annotations, job, paths, folder, files) if annotations else None
    failed, counts, unsure = [], Counter[str](), []
    with restored(job, checkpoint) as (engine, marker):
        refuse_without_verdicts(job, marker)
        predictor = predictor_for(job, engine, calibration := job.calibration(marker))
        predictor.refuse_further_inputs({"image": blank}, "image files")
        describe = functools.partial(_describe, job, calibration, images, folder, annotator)
        columns = (task := job.task).defect_columns
        with (
            folder.table(PREDICTIONS) as add_row,
            folder.table(DEFECTS, ("file", *columns)) if columns else nullcontext() as add_defect,
            closing(_rows(predictor, images, describe)) as rows,
        ):
            for row, defects in rows:
                add_row(row)
                for defect in defects:
                    assert add_defect
                    add_defect({"file": row["file"], **defect})
                if row["error"]:
                    log.warning(row["error"])
                    failed.append({"file": row["file"], "error": row["error"]})
                elif "verdict" in row:
                    counts[str(row["verdict"])] += 1
                    if (certainty := task.certainty(row)) is not None:
                        unsure.append((certainty, *(row[name] for name in _RANKED)))
            _write_ranking(folder, unsure)
            written = {"annotations": annotator.finish()} if annotator else {}
        notes = [*doubts_about(job, marker), *engine.graph.notices]
    if job.facts.synthetic:
        notes.append("This run was trained on synthetic data. Train on your own with --data_dir.")
    return {
        "model_dir": job.folder.path,
        "stage": marker.stage,
        "step": marker.record.step,
        "output_dir": folder.path,
        **written,
        "samples": len(files) - len(failed),
        "verdicts": dict(counts.most_common()),
        **calibration,
        "failed": failed,
        "notes": notes,
    }


def _annotator(
    name: str,
    job: Job,
    paths: Sequence[str | os.PathLike[str]],
    folder: PredictionFolder,
    files: Sequence[ImageFile],
) -> Annotator:
    refuse_unknown([name], ANNOTATORS, "format of annotations")
    if not job.task.defect_columns:
        raise UserError("--annotations applies only to models that detect defects. Leave it out.")
    refuse_among_data(folder.path, [*paths, job.settings.data_dir])
    return ANNOTATORS[name](folder, files)


def _write_ranking(folder: PredictionFolder, unsure: list[tuple[Any, ...]]) -> None:
    if unsure:
        with folder.table(TO_LABEL, _RANKED) as add_row:
            for _, *cells in sorted(unsure):
                add_row(dict(zip(_RANKED, cells, strict=True)))


def _rows(
    predictor: Predictor, images: Source, describe: Callable[[int, Sample], _Described]
) -> Generator[_Described, None, None]:
    shown = sys.stderr.isatty() and log.isEnabledFor(logging.INFO)
    with (
        ThreadPoolExecutor(_WRITERS) as writers,
        tqdm(total=len(images), unit=" images", disable=not shown, leave=False) as bar,
    ):
        for results in predictor.run(images):
            indices = results.batch["index"].tolist()
            predictions = (rows_of(results.predictions, row) for row in range(len(indices)))
            yield from writers.map(describe, indices, predictions)
            bar.update(len(indices))


def _describe(
    job: Job,
    calibration: Metrics,
    images: _Images,
    folder: PredictionFolder,
    annotator: Annotator | None,
    index: int,
    prediction: Sample,
) -> _Described:
    """Write one file's pictures, and return its row and its defects. All rows have one form."""
    task, file, error = job.task, images.files[index], images.errors.get(index)
    if not error and (cause := CAUSES[prediction.get(CAUSE, 0)]):
        error = f"{file.path}: the frame is not usable, since {cause}."
    if not error and any(v.dtype.kind == "f" and np.isnan(v).any() for v in prediction.values()):
        error = f"{file.path}: the model's output is NaN. Try another --checkpoint or run."
    cells = task.columns(prediction, calibration, job.facts.class_names)
    if has_pictures := task.maps or task.mask(prediction, (1, 1)) is not None:
        cells |= dict.fromkeys(("mask", "overlay"))
    if has_pictures and not error:
        try:
            image = file.read()  # Again, since a batch of originals may not fit in memory.
        except UserError as reason:
            error = str(reason)
        else:
            mask = task.mask(prediction, image.shape[:2])
            assert mask is not None
            cells |= folder.add_pictures(
                file, mask, task.overlay(image, prediction, job.facts.palette)
            )
    row = {"file": file.path, **(dict.fromkeys(cells) if error else cells), "error": error}
    found = [] if error else task.defects(prediction)
    defects = [dict(zip(task.defect_columns, each, strict=True)) for each in found]
    if annotator and not error:
        annotator.add(file, prediction, defects)
    return row, defects
