"""What a task wants a report to show, as plain data. towers.reporting draws it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

CASES_SHOWN = 6
ERRORS_PICTURED = 24  # Further errors are listed by name.


@dataclass(frozen=True)
class Headline:
    title: str
    value: str | float | None
    detail: str = ""


@dataclass(frozen=True)
class Chart:
    title: str
    caption: str


@dataclass(frozen=True, kw_only=True)
class Curves(Chart):
    axes: tuple[str, str]
    lines: Mapping[str, tuple[np.ndarray, np.ndarray]]
    points: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    shares: bool = False  # Both axes run from 0 to 1, and the lines are steps.


@dataclass(frozen=True, kw_only=True)
class Histogram(Chart):
    axis: str
    groups: Mapping[str, np.ndarray]
    marks: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Confusion(Chart):
    names: Sequence[str]
    counts: np.ndarray  # True classes are rows.


@dataclass(frozen=True, kw_only=True)
class Bars(Chart):
    shares: Mapping[str, float | None]


@dataclass(frozen=True)
class Case:
    index: int  # In the split.
    caption: str
    fault: str = ""  # Such as "missed"; empty if the sample was judged rightly.


@dataclass(frozen=True)
class Gallery:
    title: str
    caption: str
    cases: Sequence[Case]
    colours: Mapping[str, Sequence[int]] = field(default_factory=dict)  # A key to the pictures.
    pictured: int | None = None  # Cases after this many are listed without pictures.


@dataclass(frozen=True, kw_only=True)
class Review:
    headlines: Sequence[Headline] = ()
    charts: Sequence[Chart] = ()
    galleries: Sequence[Gallery] = ()
    panel_titles: Sequence[str] = ()  # For the pictures of `Task.panels`.
    meanings: Mapping[str, str] = field(default_factory=dict)  # By the figure's name.


def lowest(
    values: np.ndarray, among: np.ndarray | None = None, count: int | None = CASES_SHOWN
) -> list[int]:
    """The indices of the `count` lowest values, of those where `among` is true."""
    order = np.argsort(values, kind="stable")
    return list((order if among is None else order[among[order]])[:count].tolist())
