"""What a usable frame looks like: limits on each measure, learnt from the training pictures."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from towers.data.feeding.sampler import evenly_spaced
from towers.tasks.defect.guard import envelope
from towers.tasks.defect.guard.measures import OF_TEXTURE, VIEW_SIZE, is_mostly_flat, measure

CAUSE = "unusable_cause"  # Its name among a picture's predictions and an export's outputs.
# Exports give a cause by its place here, so new ones go last. A usable frame has the first.
CAUSES = (
    USABLE := "",
    _BLANK := "it is blank",
    _DARK := "it is too dark",
    _BRIGHT := "it is too bright",
    _LOST := "a part of it is lost",
    _BLURRED := "it is blurred, or compressed too much",
    _DULL := "it has too little contrast, as with no part in view or a fogged lens",
    _NOISY := "it is too noisy",
    _TINTED := "its colours are off",
    _OTHER_VIEW := "it does not show the view that was trained",
    NO_SCORE := "the model gives it no score",
    _HIDDEN := "a part of it has lost its detail, as from dirt, glare or grease",
    _UNEVEN := "it is unevenly lit",
    OTHER_SCALE := "it is much larger or smaller than the training pictures",
    OTHER_SHAPE := "it has another shape than the region of interest",
)


class _Limit(NamedTuple):
    measure: str  # The start of the names of the measures that it holds for.
    side: int  # -1 for a lower limit, and 1 for an upper one.
    slack: float  # The least room beyond the training pictures. Most measures are logarithms.
    cause: str


# A frame gets the cause of the first limit that it breaks.
_LIMITS = (
    _Limit("brightness", -1, 0.25, _DARK),
    _Limit("brightness", 1, 0.25, _BRIGHT),
    _Limit("clipped", 1, 0.2, _BRIGHT),
    _Limit("lost", 1, 0.05, _LOST),
    _Limit("sharpness", -1, 0.2, _BLURRED),
    _Limit("contrast", -1, 0.2, _DULL),
    _Limit("coarse", -1, 0.25, _BLURRED),
    _Limit("fine", -1, 0.4, _BLURRED),
    _Limit("evenness", -1, 0.4, _OTHER_VIEW),
    _Limit("empty", -1, 0.6, _OTHER_VIEW),
    _Limit("grain", 1, 0.5, _NOISY),
    _Limit("tint", -1, 0.15, _TINTED),
    _Limit("tint", 1, 0.15, _TINTED),
    _Limit("view", 1, 0.08, _OTHER_VIEW),
    _Limit("hidden", 1, 0.03, _HIDDEN),
    _Limit("shadow", -1, 0.3, _HIDDEN),
    _Limit("shaded", 1, 0.025, _UNEVEN),
)
_MOST_VIEWS = 128
_MOST_A_CELL = 0.5  # What one cell adds to the distance of two views, so that a defect adds little.
_VIEW_STEP = np.float32(0.045)  # A view is stored in signed bytes of this size.
_STRAYS = 0.01  # The share of training pictures, at each end of a measure, that may be faulty.
_BLANK_BYTES, _BLANK_FLOATS = 1.5 / 255, 1e-5  # A frame's standard deviation, from black to white.
_NEARLY_BLACK, _NEARLY_WHITE = 0.04, 0.98


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Without any `lowest`, as in a run that has learnt none, only a blank frame is unusable."""

    span: tuple[float, float]  # The values of black and white.
    lowest: dict[str, float] = field(default_factory=dict)  # By measure.
    highest: dict[str, float] = field(default_factory=dict)
    views: list[str] = field(default_factory=list)  # Of some training pictures, in hexadecimal.
    envelope: list[list[float]] = field(default_factory=list)  # See `envelope.py`.

    def __post_init__(self) -> None:
        numbers = [*self.span, *self.lowest.values(), *self.highest.values()]
        if not (np.isfinite(numbers).all() and self.span[0] < self.span[1]):
            raise ValueError("a limit is out of range")
        if any(len(bytes.fromhex(view)) != VIEW_SIZE for view in self.views):
            raise ValueError("a view is damaged")
        if "hidden" in self.highest and not envelope.is_sound(self.envelope):
            raise ValueError("the envelope is damaged")
        if bool(self.views) != ("view" in self.highest) or (self.lowest and not self.highest):
            raise ValueError("a limit is missing")

    def causes(self, images: tf.Tensor, sizes: tf.Tensor, sites: np.ndarray) -> tf.Tensor:
        """Each picture's place in CAUSES."""
        measures, views = measure(images, sizes, sites, self.span)
        if self.views:
            known = np.frombuffer(bytes.fromhex("".join(self.views)), np.int8) * _VIEW_STEP
            apart = tf.minimum(tf.abs(views[:, None] - known.reshape(-1, VIEW_SIZE)), _MOST_A_CELL)
            measures["view"] = tf.reduce_min(tf.reduce_mean(apart, 2), 1)
        if "hidden" in self.highest:
            cells = np.array(self.envelope, np.float32)
            measures |= envelope.excesses(views, measures["brightness"], cells)
        checks = [] if self.lowest else _against_blanks(self.span)
        for limit in _LIMITS:
            bounds = self.lowest if limit.side < 0 else self.highest
            held = (name for name in measures if name in bounds and name.startswith(limit.measure))
            checks += [(name, limit.side, bounds[name], limit.cause) for name in held]
        names, sides, ends, causes = zip(*checks, strict=True)
        # Asked this way round, a NaN holds no limit.
        values = tf.stack([measures[name] for name in names], 1)
        signs = np.array(sides, np.float32)
        holds = values * signs <= np.array(ends, np.float32) * signs
        first = tf.reduce_min(tf.cast(holds, tf.int32) * len(names) + tf.range(len(names)), 1)
        codes = np.array([CAUSES.index(cause) for cause in (*causes, USABLE)], np.int32)
        return tf.gather(codes, first)


def learn_limits(
    span: tuple[float, float],
    measures: Mapping[str, np.ndarray],
    views: np.ndarray,
    groups: Sequence[str],
    is_good: np.ndarray,
) -> Limits:
    """From the training pictures' measures. The fewer they are, the more room they are given."""
    blanks = [side * measures[n] > side * bound for n, side, bound, _ in _against_blanks(span)]
    is_blank = np.any(blanks, axis=0)
    # Where many good pictures are blank, that is how this line's good parts look.
    is_sound = np.isfinite(views).all(1) & ~(is_blank & (4 * sum(is_blank[is_good]) < sum(is_good)))
    if not is_sound.any():
        return Limits(span=span)
    measures = {name: values[is_sound] for name, values in measures.items()}
    if is_mostly_flat(measures):  # As against a backlight. A defect would be all its detail.
        measures = {name: v for name, v in measures.items() if not name.startswith(OF_TEXTURE)}
    lowest, highest = _bounds(measures)
    kept = np.flatnonzero(is_sound)[is_within := _within(measures, lowest, highest)]
    if len(kept) < 2:
        return Limits(span=span, lowest=lowest, highest=highest)
    views, parts = views[kept], np.asarray(groups)[kept]
    chosen = np.array(evenly_spaced(len(kept), _MOST_VIEWS))
    if len(set(parts[chosen])) < 2:  # One part cannot tell how the next will differ.
        parts = np.arange(len(kept))
    apart = np.minimum(np.abs(views[:, None] - views[chosen]), _MOST_A_CELL).mean(axis=2)
    # A new picture shows a new part, so none is measured against its own.
    nearest = apart.min(axis=1, where=parts[:, None] != parts[chosen], initial=_MOST_A_CELL)
    highest |= _bounds({"view": nearest})[1]
    chosen = chosen[nearest[chosen] <= highest["view"]]
    steps = np.rint(views[chosen] / _VIEW_STEP).clip(-128, 127).astype(np.int8)
    stored = [view.tobytes().hex() for view in steps]
    cells, excesses = envelope.learn(views, measures["brightness"][is_within], parts)
    highest |= _bounds(excesses)[1]
    return Limits(span=span, lowest=lowest, highest=highest, views=stored, envelope=cells)


def _against_blanks(span: tuple[float, float]) -> list[tuple[str, int, float, str]]:
    """A deep camera's pictures may use a sliver of their range, so they must be wholly flat."""
    if span[1] != 255:
        return [("spread", -1, _BLANK_FLOATS, _BLANK)]
    return [
        ("brightest", -1, _NEARLY_BLACK, _DARK),
        ("darkest", 1, _NEARLY_WHITE, _BRIGHT),
        ("spread", -1, _BLANK_BYTES, _BLANK),
    ]


def _bounds(measures: Mapping[str, np.ndarray]) -> tuple[dict[str, float], dict[str, float]]:
    lowest: dict[str, float] = {}
    highest: dict[str, float] = {}
    for limit in _LIMITS:
        for name in (name for name in measures if name.startswith(limit.measure)):
            values = np.sort(measures[name])
            strays = math.ceil(_STRAYS * len(values)) if len(values) > 4 else 0
            low, high = values[strays], values[-1 - strays]
            room = limit.slack * (1 + 4 / len(values)) + (high - low) * (0.05 + 3 / len(values))
            bounds, bound = (lowest, low - room) if limit.side < 0 else (highest, high + room)
            bounds[name] = round(float(bound), 4)
    return lowest, highest


def _within(
    measures: Mapping[str, np.ndarray], lowest: Mapping[str, float], highest: Mapping[str, float]
) -> np.ndarray:
    holds = [measures[name] >= bound for name, bound in lowest.items()]
    return np.asarray(np.all(holds + [measures[n] <= bound for n, bound in highest.items()], 0))
