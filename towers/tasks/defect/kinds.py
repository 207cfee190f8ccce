"""An evaluation's errors by kind of defect."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from towers.data.source import KIND_NAME, NO_KIND
from towers.tasks.base import Arrays, Metrics
from towers.tasks.defect.pictures import NOT_JUDGED
from towers.tasks.scores import is_usable


def plain_kind(learnt: Sequence[str]) -> str:
    """The name of a defect whose kind nothing tells."""
    return learnt[0] if len(learnt) == 1 else "defect"


def kind_figures(records: Arrays, flagged: np.ndarray, learnt: Sequence[str]) -> Metrics:
    if "kinds" not in records:
        return {}
    is_right, defective = records["kinds"][:, 1], records["label"] == 1
    judged, kinds = defective & flagged & (is_right != NOT_JUDGED), _true_kinds(records, learnt)
    others = np.unique(kinds[defective]).tolist()
    names = list(dict.fromkeys([*learnt, *others])) or [plain_kind(learnt)]
    members = (defective & (kinds == name) for name in names)
    return {
        "by_kind": {
            name: {"count": int(among.sum()), "misses": int((among & ~flagged).sum())}
            for name, among in zip(names, members, strict=True)
        },
        "kind_accuracy": float(is_right[judged].mean()) if judged.any() else None,
    }


def errors_by_kind(records: Arrays, flagged: np.ndarray, learnt: Sequence[str]) -> np.ndarray:
    """A miss goes by the picture's true kind, and a false alarm by its strongest region's."""
    found = np.where(is_usable(records), _named(records["regions"][:, 2], learnt), "not usable")
    misses = np.char.add("misses: ", _true_kinds(records, learnt))
    errors = np.where(flagged, np.char.add("false alarms: ", found), misses)
    return np.where(flagged == (records["label"] == 1), "", errors)


def _true_kinds(records: Arrays, learnt: Sequence[str]) -> np.ndarray:
    """The data may name kinds that the run has not learnt, and may leave a defect without any."""
    kinds = _named(records["kinds"][:, 0], learnt)
    if KIND_NAME not in records:
        return kinds
    return np.where(records[KIND_NAME] == "", kinds, records[KIND_NAME])


def _named(numbers: np.ndarray, learnt: Sequence[str]) -> np.ndarray:
    names = np.array([*learnt, plain_kind(learnt)])
    return names[np.where(numbers < len(learnt), numbers, NO_KIND)]
