"""A threshold from good images alone, for a wanted share of false alarms."""

from __future__ import annotations

import math

import numpy as np

from towers.tasks.base import Figures

_EDGE = 1e-7  # Keeps the log-odds of a saturated score finite.
_SUREST = 16.5  # In log-odds: a threshold beyond it would flag nothing.
_MARGIN = 1e-3  # In log-odds: above rounding, so that equal scores are never flagged.
_USUAL_TAIL = 0.05  # In log-odds: the step beyond the usual highest score that is e times as rare.
_LEAST_FOR_A_TAIL = 20


def calibration_for(good: np.ndarray, rate: float, usual: float | None = None) -> Figures:
    """`good` are the scores, from 0 to 1, of good images that training has not seen.

    A new good image outscores the k-th highest of n with a chance of k / (n + 1). Where even the
    highest would flag too many, the threshold moves on as if the scores' tail were exponential.
    A few scores say little of that tail, so a model may name the `usual` highest of good images.
    """
    if not len(good):
        warning = (
            "The validation data has no good image, so the threshold is the default, 0.5. "
            "Raise --val_fraction to fit one."
        )
        return {"threshold": 0.5, "threshold_source": "default", "warnings": [warning]}
    scores = np.sort(good.astype(np.float64))[::-1].clip(_EDGE, 1 - _EDGE)
    odds, allowed = np.log(scores / (1 - scores)), rate * (len(good) + 1)
    fitted: Figures = {"threshold_source": f"false alarm rate {rate} on validation data"}
    if allowed >= 1:
        cut = odds[int(allowed) - 1]
    else:
        cut = max(odds[0], _beyond_the_tail(odds, allowed))
        if usual is not None:
            most = max(odds[0], math.log(usual / (1 - usual))) - _USUAL_TAIL * math.log(allowed)
            cut = min(cut, most) if len(good) >= _LEAST_FOR_A_TAIL else most
        fitted["warnings"] = [
            f"A false alarm rate of {rate} takes {math.ceil(1 / rate) - 1} good validation images "
            f"to measure, and there are {len(good)}. So the threshold is an estimate, above their "
            "highest score. For a sounder one, start a new run with more good images or a larger "
            "--val_fraction."
        ]
    return {"threshold": 1 / (1 + math.exp(-min(cut + _MARGIN, _SUREST))), **fitted}


def _beyond_the_tail(falling: np.ndarray, allowed: float) -> float:
    """Allows for how little a few scores tell of the tail's length: the fewer, the farther."""
    count = min(max(len(falling) // 4, 4), len(falling) - 1)
    excess = float(np.sum(falling[:count] - falling[count]))
    return float(falling[count] + excess * (((count + 1) / allowed) ** (1 / max(count, 1)) - 1))
