"""Figures and thresholds for two-class scores. An image is flagged if score >= threshold."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from towers.tasks.defect.guard.limits import CAUSE

VERDICTS = ("good", "defective")
_WEAK_KAPPA = 0.2


def flagged_at(scores: np.ndarray | np.floating, threshold: float | np.ndarray) -> np.ndarray:
    """In float64, since a threshold between two float32 scores may round to one of them."""
    return np.asarray(scores, np.float64) >= threshold


def lowest_flagged(threshold: float) -> np.float32:
    """The lowest float32 score that is flagged, for a graph that has no float64."""
    nearest = np.float32(np.clip(threshold, -1e38, 1e38))
    return nearest if flagged_at(nearest, threshold) else np.nextafter(nearest, np.float32("inf"))


def flagged_in(records: Mapping[str, np.ndarray], threshold: float | np.ndarray) -> np.ndarray:
    """Each image's verdict. One that is not usable is flagged, whatever its score."""
    is_found = flagged_at(records["score"], threshold) & has_regions(records)
    return np.asarray(is_found | ~is_usable(records))


def has_regions(records: Mapping[str, np.ndarray]) -> np.ndarray:
    """False for an image whose regions are all too small, which is good whatever its score."""
    return records["regions"][:, 0] > 0 if "regions" in records else _all_of(records)


def is_usable(records: Mapping[str, np.ndarray]) -> np.ndarray:
    return records[CAUSE] == 0 if CAUSE in records else _all_of(records)


def _all_of(records: Mapping[str, np.ndarray]) -> np.ndarray:
    return np.ones(np.shape(records["score"]), bool)


def ranking_figures(labels: np.ndarray, scores: np.ndarray) -> dict[str, Any]:
    """Figures that need no stored threshold. They are None unless both classes are there."""
    from sklearn import metrics  # Takes a second to import, which most runs need not pay.

    if labels.all() or not labels.any():
        return dict.fromkeys(("average_precision", "auroc", "false_alarms_at_zero_misses"))
    lowest_defect = scores[labels == 1].min()
    return {
        "average_precision": float(metrics.average_precision_score(labels, scores)),
        "auroc": float(metrics.roc_auc_score(labels, scores)),
        "false_alarms_at_zero_misses": int((scores[labels == 0] >= lowest_defect).sum()),
    }


def errors_at(labels: np.ndarray, flagged: np.ndarray) -> dict[str, Any]:
    false_alarms, misses = int(flagged[labels == 0].sum()), int((~flagged)[labels == 1].sum())
    return {
        "false_alarms": false_alarms,
        "misses": misses,
        "accuracy": 1 - (false_alarms + misses) / len(labels),
    }


def best_f1_figures(labels: np.ndarray, scores: np.ndarray) -> dict[str, Any]:
    """At a threshold picked on these very scores, as papers do. The names say so."""
    names = ("best_f1", "best_f1_threshold", "false_alarms_at_best_f1", "misses_at_best_f1")
    values: tuple[Any, ...] = (None,) * len(names)
    if labels.any() and not labels.all():
        threshold = fit_threshold(labels, scores)
        errors = errors_at(labels, flagged_at(scores, threshold))
        wrong, found = errors["false_alarms"] + errors["misses"], labels.sum() - errors["misses"]
        f1 = float(2 * found / (2 * found + wrong))
        values = (f1, threshold, errors["false_alarms"], errors["misses"])
    return {f"{name}_on_this_split": value for name, value in zip(names, values, strict=True)}


def precision_recall(labels: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Recalls, rising from 0, and their precisions."""
    from sklearn import metrics

    precisions, recalls, _ = metrics.precision_recall_curve(labels, scores)
    return recalls[::-1], precisions[::-1]


def kappa(hits: np.ndarray, true: np.ndarray, found: np.ndarray) -> float | None:
    """Cohen's, from counts by class: 0 for guessing, also of the commonest class, and 1 at best."""
    if np.count_nonzero(true) < 2:
        return None
    by_chance = (true / true.sum()) @ (found / found.sum())
    return float((hits.sum() / true.sum() - by_chance) / (1 - by_chance))


def low_kappa(value: float | None) -> str | None:
    if value is None or value >= _WEAK_KAPPA:
        return None
    return f"its kappa is {value:.2f}, where guessing gives 0"


def rate_interval(count: int, total: int) -> tuple[float, float]:
    """Wilson's 95% interval, which stays honest for few samples and for a count of 0."""
    z = 1.96
    centre, spread = count + z**2 / 2, z * (count * (total - count) / total + z**2 / 4) ** 0.5
    return max(0, (centre - spread) / (total + z**2)), min(1, (centre + spread) / (total + z**2))


def fit_threshold(labels: np.ndarray, scores: np.ndarray, recall: float | None = None) -> float:
    """The threshold with the best F1, or the highest that reaches `recall`.

    It lies midway between two scores, so that rounding on other hardware flips no verdict.
    """
    from sklearn import metrics

    precisions, recalls, cuts = metrics.precision_recall_curve(labels, scores.astype(np.float64))
    precisions, recalls = precisions[:-1], recalls[:-1]
    if recall:
        chosen = np.flatnonzero(recalls >= recall)[-1]
    else:
        chosen = np.argmax(precisions * recalls / np.maximum(precisions + recalls, 1e-12))
    below = cuts[chosen - 1] if chosen else min(0, 2 * cuts[0])  # Scores may be negative.
    return float((cuts[chosen] + below) / 2)
