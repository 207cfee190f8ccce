"""Scores several runs on the same pictures, and tells whether their verdicts differ by chance."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from towers.data.source import Dataset, Source, Subset
from towers.data.splits.drawing import VALIDATED, units_of, used_parts
from towers.data.splits.leaks import image_keys
from towers.errors import UserError
from towers.inference.scored_data import all_pictures, data_to_score, on_known_groups
from towers.inference.scoring import scored
from towers.runs.job import Job
from towers.tasks.base import Judged, Metrics

_LEVEL = 0.05
_Chosen = tuple[Dataset, Source]


class SamePictures(NamedTuple):
    figures: list[Metrics]  # For each run.
    about: dict[str, Any]  # The count, and for runs that give verdicts, their errors.
    notes: list[str]


def on_new_pictures(jobs: Sequence[Job]) -> SamePictures:
    """Those of the jobs' data whose parts no run has trained or validated on."""
    chosen, total = list[_Chosen](), 0
    for job in jobs:
        dataset, source = all_pictures(job)
        is_seen, total = used_parts(source, job.folder.seen().uses_of, VALIDATED), len(source)
        chosen.append((dataset, Subset(source, np.flatnonzero(~is_seen))))
    if not (count := len((chosen := _shared(chosen))[0][1])):
        raise UserError(
            f"Each of these {total} pictures has shaped one of the runs, or shows a part that has. "
            "Give --data_dir pictures that are new to all of them."
        )
    note = (
        f"Left out {total - count} of {total} pictures, since a run has seen them or their parts."
    )
    doubts = [text for job in jobs for text in on_known_groups(job, chosen[0][1])]
    return _scored(jobs, chosen, "all", [note] * (count < total) + doubts)


def on_test_pictures(jobs: Sequence[Job]) -> SamePictures:
    """Those that all runs test on. Fewer than half of any run's own are no test of it."""
    own = [data_to_score(job, None, "test")[::2] for job in jobs]
    chosen, most = _shared(own), max(len(source) for _, source in own)
    found = f"Only {(count := len(chosen[0][1]))} of {most} test pictures are the same in all runs"
    if 2 * count < most:
        raise UserError(
            f"{found}, so their figures cannot be compared. Give --data_dir new pictures, or "
            "train the runs with one --split_seed."
        )
    return _scored(jobs, chosen, "test", [f"{found}, and only those are scored."] * (count < most))


def _shared(chosen: Sequence[_Chosen]) -> list[_Chosen]:
    """The pictures that all have, in the order of the first."""
    places = [_places(source) for _, source in chosen]
    keys = [key for key in places[0] if all(key in each for each in places)]
    return [
        (dataset, Subset(source, [each[key] for key in keys]))
        for (dataset, source), each in zip(chosen, places, strict=True)
    ]


def _places(source: Source) -> dict[tuple[str, int], int]:
    """By a picture's checksum and, for copies, its number among those."""
    places, copies = {}, Counter[str]()
    for index, key in enumerate(image_keys(source)):
        copies[key := key or source.names[index]] += 1
        places[key, copies[key]] = index
    return places


def _scored(
    jobs: Sequence[Job], chosen: Sequence[_Chosen], split: str, notes: list[str]
) -> SamePictures:
    figures, verdicts, source = [], [], chosen[0][1]
    for job, (dataset, own) in zip(jobs, chosen, strict=True):
        with scored(job, dataset, split, own) as result:
            records, calibration = result.evaluation.records, job.calibration(result.marker)
            verdicts.append(job.task.judged(records, calibration, job.facts.class_names))
            figures.append(result.figures)
            notes += [
                f"{job.folder.path}: {n}" for n in result.figures["notes"][len(dataset.notes) :]
            ]
    about: dict[str, Any] = {"samples": len(source)}
    if len(judged := [each for each in verdicts if each]) == len(jobs):
        names = sorted({name for each in judged for name in each.errors.tolist()} - {""})
        about["errors"] = {n: [int(np.sum(each.errors == n)) for each in judged] for n in names}
        about["against_first"] = [
            {"model_dir": job.folder.path, **_against(judged[0], each, source)}
            for job, each in zip(jobs[1:], judged[1:], strict=True)
        ]
    return SamePictures(figures, about, [*chosen[0][0].notes, *notes] if split == "all" else notes)


def _against(first: Judged, other: Judged, source: Source) -> dict[str, Any]:
    """Pictures of one part go right or wrong together, so the test counts parts."""
    gains = (first.errors != "").astype(int) - (other.errors != "")
    by_part = np.array([gains[unit].sum() for unit in units_of(source)])
    better, worse = int(np.sum(by_part > 0)), int(np.sum(by_part < 0))
    chance = sign_test(better, worse)
    changed = [
        {
            "sample": source.names[row],
            "verdicts": [str(each.verdicts[row]) for each in (first, other)],
            "scores": [float(each.scores[row]) for each in (first, other)],
            "is_right": bool(other.errors[row] == ""),
        }
        for row in np.flatnonzero(first.verdicts != other.verdicts).tolist()
    ]
    conclusion = "undecided" if chance >= _LEVEL else "better" if better > worse else "worse"
    misses = [int(np.char.startswith(each.errors, "misses").sum()) for each in (first, other)]
    conclusion = "mixed" if conclusion == "better" and misses[1] > misses[0] else conclusion
    counts = {"parts_better": better, "parts_worse": worse, "more_misses": misses[1] - misses[0]}
    return {"changed": changed, **counts, "p_value": chance, "conclusion": conclusion}


def sign_test(one: int, other: int) -> float:
    """The chance that a fair coin falls at least as unevenly, to either side."""
    tail = sum(math.comb(one + other, count) for count in range(min(one, other) + 1))
    return min(float(2 * tail / 2 ** (one + other)), 1.0)
