"""Ranks labelled pictures by how wrong their label looks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import numpy as np

from towers.tasks.base import Arrays
from towers.tasks.scores import flagged_in, is_usable

_FEWEST_OTHERS = 2
_RARE = 0.2  # Of the parts that have a label, the share that may have it on one picture only.


def doubtful_labels(records: Arrays, threshold: float, groups: Sequence[str]) -> list[int]:
    """The pictures whose label is contradicted, the most doubtful first.

    First come those that their part outvotes, unless the verdicts single them out as well.
    Then come the wrong verdicts, by how deep they lie among the scores of the other class.
    """
    scores, is_defect = records["score"].astype(np.float64), records["label"] == 1
    good, defects = np.sort(scores[~is_defect]), np.sort(scores[is_defect])
    depth = np.where(
        is_defect,
        (len(good) - np.searchsorted(good, scores)) / max(len(good), 1),
        np.searchsorted(defects, scores, "right") / max(len(defects), 1),
    )
    is_flagged = flagged_in(records, threshold)
    is_odd = outvoted(records["label"], groups) & (_alike(is_flagged, groups) > 1)
    is_doubtful = (is_odd | (is_flagged != is_defect)) & is_usable(records)
    order = np.lexsort((-np.abs(scores - threshold), -depth, ~is_odd))
    return list(order[is_doubtful[order]].tolist())


def outvoted(labels: np.ndarray, groups: Sequence[str]) -> np.ndarray:
    """The pictures that are alone with their label in their part, in data where that is rare.

    It is rare if a part's pictures repeat one view, and usual if each shows another side.
    """
    alike, sizes = _alike(labels, groups), _alike(np.zeros(len(labels)), groups)
    has_voters = sizes > _FEWEST_OTHERS
    is_alone = has_voters & (alike == 1)
    for label in np.unique(labels):
        is_own = has_voters & (labels == label)
        if is_alone[is_own].sum() > _RARE * len(np.unique(np.asarray(groups)[is_own])):
            is_alone &= ~is_own
    return is_alone


def _alike(values: np.ndarray, groups: Sequence[str]) -> np.ndarray:
    """For each picture, how many of its part have its value, itself included."""
    pairs = list(zip(groups, values.tolist(), strict=True))
    counts = Counter(pairs)
    return np.array([counts[pair] for pair in pairs], int)
