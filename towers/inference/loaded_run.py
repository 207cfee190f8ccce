"""A stored run that stays loaded, and predicts on data in memory."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import tensorflow as tf

from towers.cluster.failures import explained
from towers.data.adapters.from_python import as_source
from towers.data.io.pixels import PixelScale
from towers.data.rows import concatenated
from towers.data.source import Sample
from towers.errors import UserError
from towers.inference.predictor import TARGETS, predictor_for
from towers.inference.scoring import restored
from towers.internals.console import log
from towers.runs.job import Job
from towers.runs.readiness import doubts_about, refuse_without_verdicts
from towers.tasks.defect.guard.limits import CAUSES


class Loaded:
    """What `towers.load` returns. Its memory is given back by `close`, or with the object."""

    unusable_causes: Sequence[str] = CAUSES  # What each value of that output means.
    _first_input: str  # That which a bare frame is.
    _image: tf.TensorSpec | None  # The network's, if it takes one.
    _has_range: bool

    def __init__(self) -> None:
        self._resources = contextlib.ExitStack()
        self.close = weakref.finalize(self, self._resources.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _frames(self, frames: Any) -> list[Sample]:
        """Returns a dictionary for each frame, whose image is one that a camera could give."""
        if not self.close.alive:
            raise UserError("This predictor has been closed. Call towers.load again.")
        samples = _named(frames, self._first_input)
        for sample in samples:
            if self._image and "image" in sample:
                sample["image"] = self._checked(sample["image"], self._image)
        return samples

    def _checked(self, image: np.ndarray, spec: tf.TensorSpec) -> np.ndarray:
        image, channels = np.atleast_3d(image), spec.shape[-1]
        if image.shape[2] not in ((1, 3, 4) if channels in (1, 3) else (channels,)):
            raise UserError(
                f"A frame of shape {image.shape} has {image.shape[2]} channels, since those come "
                f"last. The model takes {channels}."
            )
        takes_bytes = spec.dtype == tf.uint8
        if takes_bytes != (image.dtype == np.uint8) and not self._has_range:
            wanted = "uint8" if takes_bytes else "floats, as it was trained on"
            raise UserError(f"This model takes frames of {wanted}, not {image.dtype}.")
        return image


def _named(rows: Any, name: str) -> list[Sample]:
    """Returns a dictionary of arrays for each row. A bare one is the input `name`."""
    is_picture = isinstance(rows, np.ndarray) and name == "image"
    if is_picture and (rows.ndim < 3 or (rows.ndim == 3 and rows.shape[2] in (1, 3, 4))):
        raise UserError(
            f"An array of shape {rows.shape} looks like one image, but predict takes a row a "
            "sample. Pass [image]."
        )
    try:
        if isinstance(rows, Mapping):
            rows = [dict(zip(rows, row, strict=True)) for row in zip(*rows.values(), strict=True)]
        each = [] if isinstance(rows, str) else rows
        named = (row if isinstance(row, Mapping) else {name: row} for row in each)
        samples = [{key: np.asarray(value) for key, value in row.items()} for row in named]
    except (TypeError, ValueError):
        samples = []
    if not samples:
        raise UserError("predict takes a list of frames, with at least one. Each is an array.")
    for image in (sample["image"] for sample in samples if "image" in sample):
        if image.dtype.kind not in "uif" or image.ndim not in (2, 3) or not image.size:
            raise UserError(
                "A frame must be an array of numbers, [height, width] or [height, width, "
                f"channels], not {image!r:.60}. To score files, use towers.predict."
            )
    return samples


def joined(parts: Iterable[Sample]) -> Sample:
    """Joins the outputs of several calls, and turns their bytes into text."""
    return {
        name: np.char.decode(rows.astype(bytes), errors="replace") if rows.dtype == object else rows
        for name, rows in concatenated(parts).items()
    }


class LoadedRun(Loaded):
    def __init__(self, job: Job, checkpoint: str) -> None:
        super().__init__()
        engine, marker = self._resources.enter_context(restored(job, checkpoint))
        refuse_without_verdicts(job, marker)
        for doubt in doubts_about(job, marker):
            log.warning(doubt)
        self._predictor = predictor_for(job, engine, job.calibration(marker), outputs=True)
        self._job, self._sufficient = job, set[frozenset[str]]()
        further = (name for name in job.facts.inputs if name not in TARGETS)
        self._first_input = "image" if job.facts.image_shape else next(further)
        self._image = job.facts.inputs["image"].tensor if job.facts.image_shape else None
        self._has_range = job.facts.value_range is not None

    def predict(self, frames: Any) -> Sample:
        """Takes pictures of any sizes, with the camera's own values. Returns a row for each."""
        return self._run(self._scaled(self._frames(frames)))

    @classmethod
    def predict_once(cls, job: Job, checkpoint: str, data: Any) -> Sample:
        """Takes data in any form that training does. Its floats are on the run's scale already."""
        is_bare = isinstance(data, np.ndarray) or (
            isinstance(data, list) and not any(isinstance(row, Mapping | tuple) for row in data)
        )
        with cls(job, checkpoint) as run:
            if is_bare:
                data = _named(data, run._first_input)
                data = run._scaled(data) if data[0][run._first_input].dtype.kind in "ui" else data
            return run._run(data)

    def _scaled(self, samples: list[Sample]) -> list[Sample]:
        scale = PixelScale(self._job.facts.value_range, takes_bytes=False)
        return [s | {"image": scale(s["image"])} if "image" in s else s for s in samples]

    def _run(self, data: Any) -> Sample:
        source = as_source(data)
        if (names := frozenset(first := source.get(0))) not in self._sufficient:
            if self._job.facts.image_shape and "image" not in names:
                raise UserError(f"The model takes an 'image', but the data has {list(first)}.")
            self._predictor.refuse_further_inputs(first, "the given arrays")
            self._sufficient.add(names)
        with explained(self._job.placement):
            return joined(each.predictions for each in self._predictor.run(source))
