"""Ranks labelled pictures by how wrong their label looks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import numpy as np

from towers.tasks.base import Arrays
from towers.tasks.scores import flagged_in, is_usable

_FEWEST_OTHERS = 2
_RARE = 0.2  # Of the groups that have a label, the share in which it may rightly stand alone.


def doubtful_labels(records: Arrays, threshold: float, groups: Sequence[str]) -> list[int]:
    """The pictures whose label is contradicted, the most doubtful first.

    Those that their group outvotes come before other wrong verdicts. Each sort is in the order of
    how deep the pictures lie among the scores of the other class.
    """
    rows = np.flatnonzero(is_usable(records))
    scores, is_defect = records["score"][rows].astype(np.float64), records["label"][rows] == 1
    good, defects = np.sort(scores[~is_defect]), np.sort(scores[is_defect])
    depth = np.where(
        is_defect,
        (len(good) - np.searchsorted(good, scores)) / max(len(good), 1),
        np.searchsorted(defects, scores, "right") / max(len(defects), 1),
    )
    is_flagged, own = flagged_in(records, threshold)[rows], np.asarray(groups)[rows]
    is_alone = alone_in_group(records["label"], groups)[rows]
    is_outvoted = _outvoted(is_alone, is_defect, is_flagged, own)
    is_doubtful = is_outvoted | (is_flagged != is_defect)
    order = np.lexsort((-np.abs(scores - threshold), -depth, ~is_outvoted))
    return list(rows[order[is_doubtful[order]]].tolist())


def alone_in_group(labels: np.ndarray, groups: Sequence[str]) -> np.ndarray:
    """The pictures whose label none of the several others in their group has."""
    alike, sizes = _counts(labels, np.asarray(groups))
    return np.asarray((alike == 1) & (sizes > _FEWEST_OTHERS))


def _outvoted(
    is_alone: np.ndarray, is_defect: np.ndarray, is_flagged: np.ndarray, groups: np.ndarray
) -> np.ndarray:
    """The lone labels that the verdicts do not bear out.

    If they bear out many, a group's pictures show different things, and are no witnesses.
    """
    alike, sizes = _counts(is_flagged, groups)
    is_borne_out = is_alone & (is_flagged == is_defect) & (2 * alike < sizes)
    is_outvoted = is_alone & ~is_borne_out
    for is_own in (is_defect, ~is_defect):
        with_label = np.unique(groups[is_own & (sizes > _FEWEST_OTHERS)])
        if is_borne_out[is_own].sum() > _RARE * len(with_label):
            is_outvoted &= ~is_own
    return np.asarray(is_outvoted)


def _counts(values: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each picture, how many of its group have its value, and how many the group has."""
    pairs = list(zip(groups.tolist(), values.tolist(), strict=True))
    alike, sizes = Counter(pairs), Counter(groups.tolist())
    return np.array([alike[pair] for pair in pairs]), np.array([sizes[name] for name, _ in pairs])
