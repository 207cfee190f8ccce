"""Figures and thresholds for two-class scores. An image is flagged if score >= threshold."""

from __future__ import annotations

from typing import Any

import numpy as np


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
    return float((cuts[chosen] + (cuts[chosen - 1] if chosen else 0)) / 2)
