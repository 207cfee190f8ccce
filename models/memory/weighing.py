"""Puts the memory's distances on the scale of the score, by training pictures that are held out."""

from __future__ import annotations

from typing import Any

import numpy as np

from towers import Source
from towers.data.feeding.sampler import evenly_spaced
from towers.data.source import Subset
from towers.data.splits.held_out import NEW_PART
from towers.tasks.scores import ranking_figures

STEEPNESS = 4.0  # Of the log-odds in the logarithm of the distance, where the memory is alone.
_MOST_OF_A_CLASS = 400
_SHARES = np.linspace(1, 0.1, 10)
_MOST_COST = 0.002  # In average precision on the known defects.
_LEAST_SPREAD = 0.05  # Of good pictures' log-distances. A few alike may show less by chance.


def pictures(source: Source) -> Source:
    classes = (np.flatnonzero(source.labels == label) for label in (0, 1))
    picks = [each[evenly_spaced(len(each), _MOST_OF_A_CLASS)] for each in classes]
    return Subset(source, np.sort(np.concatenate(picks)))


def fit(collected: dict[str, Any], weights: dict[str, Any]) -> dict[str, float]:
    rows = collected["evidence"].astype(float)
    _, labels, distances, *learnt = rows[rows[:, 0] != NEW_PART].T
    if not learnt:  # Nine in ten good pictures then score below 0.5.
        gain, shift = STEEPNESS, -STEEPNESS * np.quantile(distances[labels == 0], 0.9)
    else:
        gain, shift = beside(learnt[0], distances, labels)
    return {"weigh/gain": gain, "weigh/shift": shift}


def beside(learnt: np.ndarray, distances: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
    """Returns the gain and shift that make log-odds of the distances, beside the `learnt` ones.

    A typical good picture gets the same from both. With its full say, the memory reaches 0.5 on one
    good picture in a hundred. It gets less where that would outrank defects that the head finds.
    """
    typical, high = np.quantile(learnt[labels == 0], [0.5, 0.99])
    usual, far = np.quantile(distances[labels == 0], [0.5, 0.99])
    gains = _SHARES * max(-typical, high - typical, 1) / max(far - usual, _LEAST_SPREAD)
    joined = (np.maximum(learnt, typical + gain * (distances - usual)) for gain in gains)
    precisions = np.array([ranking_figures(labels, s)["average_precision"] or 0 for s in joined])
    gain = float(gains[np.argmax(precisions >= precisions.max() - _MOST_COST)])
    return gain, float(typical - gain * usual)
