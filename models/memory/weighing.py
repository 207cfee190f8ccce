"""Puts the memory's distances on the scale of the score, by training pictures that are held out."""

from __future__ import annotations

import numpy as np

from towers import Source
from towers.data.feeding.sampler import evenly_spaced
from towers.data.feeding.windows import Windows
from towers.data.splits.held_out import NEW_PART
from towers.tasks.scores import ranking_figures

STEEPNESS = 4.0  # Of the log-odds in the logarithm of the distance, where the memory is alone.
_MOST_OF_A_CLASS = 400
_SHARES = np.linspace(1, 0.1, 10)
_MOST_COST = 0.002  # In average precision on the known defects.
_LEAST_SPREAD = 0.05  # Of good pictures' log-distances. A few alike may show less by chance.


def pictures_of(source: Source) -> np.ndarray:
    """Each sample's picture, by number. A run with tiles has many samples of one."""
    return source.pictures if isinstance(source, Windows) else np.arange(len(source))


def picks(source: Source) -> np.ndarray:
    """The samples to weigh by: of each class, all that lie in some of its pictures."""
    pictures, chosen = pictures_of(source), np.zeros(len(source), bool)
    for is_of_class in (source.labels == 0, source.labels != 0):
        own = np.unique(pictures[is_of_class])
        chosen |= is_of_class & np.isin(pictures, own[evenly_spaced(len(own), _MOST_OF_A_CLASS)])
    return np.flatnonzero(chosen)


def fit(rows: np.ndarray, pictures: np.ndarray) -> dict[str, float]:
    """A row has a sample's part, label, log-distance and, with heads, their log-odds."""
    is_held_out = rows[:, 0] != NEW_PART
    rows, keys = rows[is_held_out].astype(float), (2 * pictures + rows[:, 1])[is_held_out]
    _, places = np.unique(keys, return_inverse=True)
    highest = np.full((places.max() + 1, rows.shape[1]), -np.inf)
    np.maximum.at(highest, places, rows)  # A picture scores as its worst tile does.
    _, labels, distances, *learnt = highest.T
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
