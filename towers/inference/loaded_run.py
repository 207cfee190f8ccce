"""A stored run that stays loaded, and predicts on data in memory."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np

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


class Loaded:
    """What `towers.load` returns. Its memory is given back by `close`, or with the object."""

    def __init__(self) -> None:
        self._resources = contextlib.ExitStack()
        self.close = weakref.finalize(self, self._resources.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _samples(self, frames: Any, name: str) -> list[Sample]:
        """Returns a dictionary for each frame. Bare ones are the input `name`."""
        if not self.close.alive:
            raise UserError("This predictor has been closed. Call towers.load again.")
        if (
            isinstance(frames, np.ndarray)
            and name == "image"
            and (frames.ndim < 3 or (frames.ndim == 3 and frames.shape[2] in (1, 3)))
        ):
            raise UserError(
                f"An array of shape {frames.shape} looks like one image, but predict takes a row a "
                "sample. Pass [image]."
            )
        if isinstance(frames, Mapping):
            frames = [
                dict(zip(frames, row, strict=True)) for row in zip(*frames.values(), strict=True)
            ]
        if (
            isinstance(frames, str)
            or not isinstance(frames, Iterable)
            or not (rows := list(frames))
        ):
            raise UserError("predict takes a list of frames, with at least one.")
        named = (row if isinstance(row, Mapping) else {name: row} for row in rows)
        samples = [{key: np.asarray(value) for key, value in row.items()} for row in named]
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

    def predict(self, frames: Any) -> Sample:
        """Takes pictures of any sizes, with the camera's own values. Returns a row for each."""
        scale = PixelScale(self._job.facts.value_range, takes_bytes=False)
        samples = self._samples(frames, self._first_input)
        return self._run([s | {"image": scale(s["image"])} if "image" in s else s for s in samples])

    def predict_data(self, data: Any) -> Sample:
        """Takes data in any form that training does. Its floats are on the run's scale already."""
        is_bare = isinstance(data, list) and not any(
            isinstance(row, Mapping | tuple) for row in data
        )
        if not (is_bare or isinstance(data, np.ndarray)):
            return self._run(data)
        samples = self._samples(data, self._first_input)
        is_whole = samples[0][self._first_input].dtype.kind in "ui"
        return self.predict(samples) if is_whole else self._run(samples)

    def _run(self, data: Any) -> Sample:
        source = as_source(data)
        if (names := frozenset(first := source.get(0))) not in self._sufficient:
            if self._job.facts.image_shape and "image" not in names:
                raise UserError(f"The model takes an 'image', but the data has {list(first)}.")
            self._predictor.refuse_further_inputs(first, "the given arrays")
            self._sufficient.add(names)
        with explained(self._job.placement):
            return joined(each.predictions for each in self._predictor.run(source))
