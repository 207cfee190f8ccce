"""Learns from a defect model's training pictures which frames it can judge."""

from __future__ import annotations

import contextlib
import dataclasses

import numpy as np

from towers.data.feeding.sampler import evenly_spaced
from towers.data.feeding.windows import whole_sample
from towers.data.geometry.resizing import Size, with_channels
from towers.data.geometry.roles import PADDING
from towers.data.rows import concatenated
from towers.data.source import Source
from towers.inference.graph_function import PICTURES, GraphFunction
from towers.internals.console import log
from towers.runs.job import Job
from towers.tasks.base import Tensors
from towers.tasks.defect.guard.limits import learn_limits
from towers.tasks.defect.guard.measures import lattice, measure

_MOST_PICTURES = 2000
_FOR_THE_SPAN = 24


def with_limits(job: Job, source: Source) -> Job:
    """A run keeps the limits that it has. One that began without any learns them now."""
    if not job.task.maps or job.facts.usable:
        return job
    loader = job.loader(source)
    like = loader.example["image"]

    def frame(index: int) -> tuple[np.ndarray, Size]:
        """As the guard will see it."""
        if job.settings.tile:
            image = with_channels(whole_sample(source, index)["image"], like.shape[2])
            return image[None], image.shape[:2]
        batch = loader.take(np.array([index]))
        inside = batch[PADDING][0] == 0 if PADDING in batch else np.ones(like.shape[:2], bool)
        return batch["image"], (inside[:, 0].sum(), inside[0].sum())

    span = job.limits.span
    if like.dtype != np.uint8:  # Arrays from Python may be on any scale.
        images = (frame(index)[0] for index in evenly_spaced(len(source), _FOR_THE_SPAN))
        ends = np.array([(image.min(), image.max()) for image in images], np.float64)
        low, high = float(ends.min()), float(ends.max())
        span = (low, high) if low < high and (low < 0 or high > 1) else span
    picks = evenly_spaced(len(source), _MOST_PICTURES)

    def measured(given: Tensors) -> Tensors:
        measures, view = measure(given[PICTURES], given["sizes"], lattice(job.roi), span)
        return measures | {"view": view}

    with contextlib.ExitStack() as stack:
        run = GraphFunction(measured, stack, like.shape[2])
        measures = concatenated(
            run({PICTURES: image, "sizes": np.array([size], np.int32)})
            for image, size in map(frame, picks)
        )
    views = measures.pop("view")
    groups, is_good = [source.groups[index] for index in picks], source.labels[picks] == 0
    limits = learn_limits(span, measures, views, groups, is_good)
    log.info(f"  Learnt from {len(picks)} training pictures what a usable frame looks like.")
    return dataclasses.replace(job, facts=dataclasses.replace(job.facts, usable=limits))
