"""Finds the training pictures whose label looks wrong."""

from __future__ import annotations

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np

from towers.data.feeding.sampler import evenly_spaced
from towers.data.source import Dataset, Source, Subset
from towers.errors import UserError
from towers.inference.evaluator import evaluate_source
from towers.inference.scored_data import data_to_score
from towers.inference.scoring import Scored
from towers.runs.job import Job
from towers.tasks.base import Arrays
from towers.tasks.defect.review import score_beside
from towers.tasks.defect.wrong_labels import alone_in_group
from towers.tasks.review import Case, Gallery
from towers.tasks.scores import VERDICTS

_TITLE = "Training labels to check"
_PICTURED, _SCORED = 20, 1000
_LARGEST_PART = 20  # Pictures. A larger group is a lot, and would crowd out the others.


def labels_to_check(job: Job, data: Any, result: Scored) -> tuple[Gallery, Source] | str:
    """A gallery and the source that its cases lie in, or why there is none."""
    holds_out = job.model.holds_out
    try:
        source = data_to_score(
            _on_its_own_data(job), _own(job, data), "val" if holds_out else "train"
        )[2]
    except UserError as error:
        return f"The training labels were not checked. {error}"
    calibration, listed = job.calibration(result.marker), result.marker.record.doubtful
    alone = set(compress(source.names, alone_in_group(source.labels, source.groups)))
    if holds_out and listed is not None:  # Training has judged them all, each as if it were new.
        places = {name: index for index, name in enumerate(source.names)}
        source = Subset(source, [places[name] for name in listed if name in places][:_PICTURED])
        records = _records(result, source)
        rows = list(range(len(source)))
    else:
        source = Subset(source, to_score(source.groups))
        records = _records(result, source)
        rows = job.task.doubtful_labels(records, calibration, source.groups)[:_PICTURED]
    cases = [
        Case(
            row,
            f"labelled {VERDICTS[source.labels[row]]}, "
            + "unlike the rest of its group, " * (source.names[row] in alone)
            + score_beside(records["score"][row], calibration["threshold"]),
            "doubtful",
        )
        for row in rows
    ]
    how = "without having learnt its part" if holds_out else "although it has learnt it"
    caption = (
        "Their verdict or the rest of their group contradicts their label, and the most doubtful "
        f"come first. The model judges each picture {how}."
    )
    return Gallery(_TITLE, caption, cases), source


def to_score(groups: Sequence[str]) -> list[int]:
    """An even sample that keeps each part's pictures together, since they check each other."""
    sizes, members = Counter(groups), defaultdict[str | int, list[int]](list)
    for index, group in enumerate(groups):
        members[group if sizes[group] <= _LARGEST_PART else index].append(index)
    units = list(members.values())
    count = len(units) * _SCORED // max(len(groups), _SCORED)
    return [index for unit in evenly_spaced(len(units), count) for index in units[unit]]


def _records(result: Scored, source: Source) -> Arrays:
    return (
        evaluate_source(result.predictor, source).records if len(source) else {"score": np.zeros(0)}
    )


def _on_its_own_data(job: Job) -> Job:
    stored = job.folder.settings().run
    own: dict[str, Any] = {
        name: stored.get(name) for name in ("data_dir", "layout", "encoding", "folds_file")
    }
    return dataclasses.replace(job, settings=dataclasses.replace(job.settings, **own))


def _own(job: Job, data: Any) -> Dataset | None:
    """A run that was trained from Python has only what the caller passes again."""
    return data if job.facts.from_python and isinstance(data, Dataset) else None
