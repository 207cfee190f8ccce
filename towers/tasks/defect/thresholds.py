"""Fits a defect model's threshold on validation scores.

Good pictures are many and defects few, so the threshold is anchored on the good ones. No single
picture decides it, since any label may be wrong.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from towers.tasks.scores import fit_threshold, flagged_at, has_regions, is_usable

FALSE_ALARM_RATE = 0.02
DEFAULT: Mapping[str, Any] = {"threshold": 0.5, "threshold_source": "default"}

# Lengths are in log-odds, unless a model's scores lie outside 0 to 1.
_EDGE = 1e-7  # Keeps the log-odds of a saturated score finite.
_SUREST = 16.0  # A threshold beyond it would flag nothing.
_MARGIN = 1e-3  # Above rounding, so that equal scores are never flagged.
_STRAY = 0.002  # A score whose lead over the next is this unlikely is no good part's.
_RANK = 2  # Of the highest good score that is relied on.
_LEAST_FOR_A_TAIL = 20  # With fewer scores, the threshold also lies beyond the `usual` highest.
_BEYOND_THE_USUAL = 0.05  # The length of the tail there.
_HALF_TRUSTED = 10  # This many defects take the threshold halfway to where they would have it.
# As shares of the distance between a typical good picture and a typical defect.
_LEAST_TAIL, _LEAST_BLUR, _BLUR = 0.03, 0.05, 0.1
_MANY = 100  # Of each class.
_OF_SPREAD = 0.5  # Good pictures that score much alike are blurred less than defects.


class Tail(NamedTuple):
    """What is assumed of good pictures' highest scores, before any is seen."""

    length: float = 0.5  # The step that makes a score e times as rare.
    weight: int = 1  # As how many pictures that counts.
    usual: float | None = None  # A score that they usually stay below.


class Validated:
    """The scores of validation pictures. An unusable one is flagged anyway, and so has no say."""

    def __init__(self, records: Mapping[str, np.ndarray]) -> None:
        usable = is_usable(records)
        self._scores = records["score"][usable].astype(np.float64)
        self._is_defect = records["label"][usable] == 1
        self._can_flag = has_regions(records)[usable]
        self._in_odds = bool(((self._scores >= 0) & (self._scores <= 1)).all())
        self._places = self._place_of(self._scores)
        self.defects, self.good = int(self._is_defect.sum()), int((~self._is_defect).sum())

    def for_false_alarms(self, rate: float, tail: Tail) -> dict[str, Any]:
        if not self.good:
            warning = (
                "The validation data has no good image, so the threshold is the default, 0.5. "
                "Raise --val_fraction to fit one."
            )
            return {**DEFAULT, "warnings": [warning]}
        # An estimate that is right on average would flag too many in a third of all runs.
        is_beyond = rate * (self.good + 1) < _RANK
        threshold = self._score_at(self._anchor(rate / 2 if is_beyond else rate, tail))
        # A new good picture outscores the k-th highest of n with a chance of k / (n + 1).
        supported = (self._flagged(threshold)[~self._is_defect].sum() + 1) / (self.good + 1)
        if supported <= rate:
            return _fitted(threshold, f"false alarm rate {rate} on validation data")
        found = f"the {self.good} good validation images support a rate of {supported:.2g}"
        return _fitted(threshold, f"an estimate for false alarm rate {rate}; {found}")

    def for_fewest_errors(self) -> dict[str, Any]:
        """Defects may pull the threshold down freely, but up only as far as their number warrants.

        The few that were seen are no sign that a fainter one will not come.
        """
        if not (self.good and (self._is_defect & self._can_flag).any()):
            return self._without_defects()
        good, defects = self._places[~self._is_defect], self._places[self._is_defect]
        distance = max(np.median(defects) - np.median(good), np.std(self._places), _MARGIN)
        anchor = self._anchor(FALSE_ALARM_RATE, Tail(_LEAST_TAIL * distance))
        falling = np.sort(good)[::-1]
        spread = np.std(falling[_count_strays(falling, Tail()) :]) / distance
        blurs = np.array([np.clip(_OF_SPREAD * spread, _LEAST_BLUR, _BLUR), _BLUR]) * distance
        blurs *= min(_MANY / min(self.good, self.defects), 1) ** 0.5  # Many need less smoothing.
        best = self._fewest_errors(blurs, np.median(good) + _MARGIN)
        trust = self.defects / (self.defects + _HALF_TRUSTED)
        threshold = self._score_at(min(best, anchor + trust * (best - anchor)))
        if not self._flagged(threshold)[self._is_defect].any():  # The scores may be saturated.
            threshold = min(
                threshold, fit_threshold(self._is_defect, self._scores), key=self._errors
            )
        return _fitted(
            threshold,
            f"an estimate for the fewest errors, from {self.good} good and {self.defects} "
            "defective validation images",
        )

    def for_recall(self, recall: float) -> dict[str, Any]:
        # No threshold finds a defect whose regions are too small, so the others must make up.
        if not (found := self._is_defect & self._can_flag).any():
            return self.for_fewest_errors()
        needed, kept = min(recall * (self.defects / found.sum()), 1), found | ~self._is_defect
        threshold = fit_threshold(self._is_defect[kept], self._scores[kept], needed)
        if self.defects * (1 - recall) < 1 and self.good:  # Too few to show so rare a miss.
            threshold = min(threshold, self.for_fewest_errors()["threshold"])
        supported = self._flagged(threshold)[self._is_defect].sum() / (self.defects + 1)
        if supported >= recall:
            return _fitted(threshold, f"recall {recall} on validation data")
        shown = f"the {self.defects} validation defects support a recall of {supported:.2g}"
        return _fitted(threshold, f"an estimate for recall {recall}; {shown}")

    def _without_defects(self) -> dict[str, Any]:
        """A model that has learnt defects means them by 0.5. Only seen good ones may raise that."""
        fitted = self.for_false_alarms(FALSE_ALARM_RATE, Tail())
        highest = self._places[~self._is_defect].max(initial=-_SUREST) + _MARGIN
        if fitted["threshold"] <= (limit := max(DEFAULT["threshold"], self._score_at(highest))):
            return fitted
        return _fitted(limit, f"an estimate from {self.good} good validation images, and no defect")

    def _anchor(self, rate: float, tail: Tail) -> float:
        """Where all but `rate` of new good pictures pass."""
        is_good = ~self._is_defect
        order = np.argsort(-self._places[is_good], kind="stable")
        falling, can_flag = self._places[is_good][order], self._can_flag[is_good][order]
        kept = slice(_count_strays(falling, tail), None)
        # One without a large enough region is no false alarm, and so counts as ordinary.
        falling = np.where(can_flag, falling, np.minimum(falling, np.median(falling)))[kept]
        falling, allowed = np.sort(falling)[::-1], rate * (len(falling) + 1)
        rank = _RANK if len(falling) > 4 else 1
        if allowed >= rank:
            return float(falling[int(allowed) - 1]) + _MARGIN
        seen = float(falling[rank - 1])
        if tail.usual is not None and len(falling) < _LEAST_FOR_A_TAIL:
            start = max(seen, float(self._place_of(np.array(tail.usual))))
            seen = start + _BEYOND_THE_USUAL * math.log(rank / allowed)
        # Beyond what was seen, the tail is taken as exponential from the lowest score that tells
        # its length. The fewer scores do, the farther the threshold goes.
        total, count = _spacings(falling, rank, tail)
        lowest = rank + count - tail.weight
        beyond = falling[lowest - 1] + total * ((lowest / allowed) ** (1 / count) - 1)
        return max(seen, float(beyond)) + _MARGIN

    def _fewest_errors(self, blurs: np.ndarray, lowest: float) -> float:
        """Good and defective scores are blurred, or the result would follow single pictures."""
        places, is_defect = self._places[self._can_flag], self._is_defect[self._can_flag]
        cuts = np.linspace(lowest, max(np.median(places[is_defect]), lowest), 201)
        scales = np.where(is_defect, 1 / blurs[1], -1 / blurs[0])
        # In logarithms, so that a wide gap still has a middle.
        errors = [np.logaddexp.reduce(-np.logaddexp(0, scales * (places - c))) for c in cuts]
        return float(cuts[np.argmin(errors)])

    def _errors(self, threshold: float) -> int:
        return int(np.sum(self._flagged(threshold) != self._is_defect))

    def _flagged(self, threshold: float) -> np.ndarray:
        return np.asarray(flagged_at(self._scores, threshold) & self._can_flag)

    def _place_of(self, scores: np.ndarray) -> np.ndarray:
        return _log_odds(scores) if self._in_odds else scores

    def _score_at(self, place: float) -> float:
        return 1 / (1 + math.exp(-min(place, _SUREST))) if self._in_odds else place


def distance_between(score: float, threshold: float) -> float:
    """In log-odds, unless the score lies outside 0 to 1."""
    pair = np.array([score, threshold], np.float64)
    return float(np.ptp(_log_odds(pair) if 0 < threshold < 1 and 0 <= score <= 1 else pair))


def _log_odds(scores: np.ndarray) -> np.ndarray:
    inside = scores.clip(_EDGE, 1 - _EDGE)
    return np.asarray(np.log(inside / (1 - inside)))


def _spacings(falling: np.ndarray, rank: int, tail: Tail) -> tuple[float, int]:
    """A sum of estimates of the tail's length, from the scores of `rank` on, and their number."""
    gaps = -np.diff(falling[rank - 1 : rank + max(len(falling) // 4, 4)])
    total = float(gaps @ np.arange(rank, rank + len(gaps)))
    return total + tail.length * tail.weight, len(gaps) + tail.weight


def _count_strays(falling: np.ndarray, tail: Tail) -> int:
    """The highest scores that stand so far apart that their pictures are probably defects."""
    most = (len(falling) > 2) + (len(falling) > 15) + len(falling) // 50
    for count in range(most, 0, -1):
        total, weight = _spacings(falling[count:], 1, tail)
        if falling[count - 1] - falling[count] > total * (_STRAY ** (-1 / weight) - 1):
            return count
    return 0


def _fitted(threshold: float, source: str) -> dict[str, Any]:
    return {"threshold": threshold, "threshold_source": source}
