"""Fills the report's template. The page has no script and refers to no other file."""

from __future__ import annotations

import base64
import math
from collections.abc import Mapping, Sequence
from typing import Any

import cv2
import jinja2
import numpy as np

from towers.data.geometry.resizing import resize_image
from towers.reporting.plots import svg
from towers.tasks.base import Metrics
from towers.tasks.review import Bars, Chart, Confusion, Review

_LONGEST_SIDE = 768
_ABOUT = ("model_dir", "stage", "step", "data", "synthetic", "split", "notes")
_MEANINGS = {
    "samples": "Samples in this split, each scored once.",
    "kappa": "How far the accuracy has come from guessing, which gives 0, to no mistake, at 1.",
    "loss": "The stage's loss, averaged over this split.",
}


def render(
    *,
    model: str,
    figures: Metrics,
    review: Review,
    history: Sequence[Chart],
    names: Sequence[str],
    panels: Mapping[int, Sequence[np.ndarray]],
) -> str:
    """`names` and `panels` are by sample index."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("towers.reporting", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": _number, "svg": svg, "jpeg": _jpeg, "mix_ups": _mix_ups}
    environment.tests["confusion"] = lambda chart: isinstance(chart, Confusion)
    environment.tests["bars"] = lambda chart: isinstance(chart, Bars)
    return environment.get_template("report.html").render(
        model=model,
        figures=figures,
        table=_table(figures, {**_MEANINGS, **review.meanings}),
        review=review,
        history=history,
        names=names,
        panels=panels,
    )


def _table(figures: Metrics, meanings: Mapping[str, str]) -> list[tuple[str, Any, str]]:
    rows = []
    for name, value in figures.items():
        if isinstance(value, Mapping):
            rows += [(f"{name}: {key}", inner, "") for key, inner in value.items()]
        elif name not in _ABOUT and not isinstance(value, list):
            rows.append((name, value, meanings.get(name, "")))
    return rows


def _number(value: Any) -> str:
    if isinstance(value, Mapping):
        return ", ".join(f"{name} {_number(inner)}" for name, inner in value.items())
    if isinstance(value, tuple):
        return " to ".join(map(_number, value))
    if not isinstance(value, float | np.floating):
        return "undefined" if value is None else str(value)
    value = float(value)
    if math.isnan(value):
        return "undefined"
    if 0.9995 <= value < 1:  # Rounding must not make it look perfect.
        return f"{math.floor(value * 1e5) / 1e5:.5f}"
    return f"{value:.3f}" if value == 0 or 0.01 <= abs(value) < 1000 else f"{value:.3g}"


def _jpeg(picture: np.ndarray) -> str:
    scale = min(1, _LONGEST_SIDE / max(picture.shape[:2]))
    height, width = (max(1, round(side * scale)) for side in picture.shape[:2])
    pixels = np.atleast_3d(resize_image(picture, (height, width)))[..., ::-1]
    encoded = cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, 90])[1]
    return "data:image/jpeg;base64," + base64.b64encode(encoded.tobytes()).decode()


def _mix_ups(chart: Confusion, limit: int = 12) -> list[tuple[str, str, int]]:
    """The commonest errors, for a matrix that is too large to read."""
    errors = chart.counts * ~np.eye(len(chart.counts), dtype=bool)
    order = np.argsort(-errors, axis=None, kind="stable")[:limit]
    return [
        (chart.names[true], chart.names[found], int(errors[true, found]))
        for true, found in zip(*np.unravel_index(order, errors.shape), strict=True)
        if errors[true, found]
    ]
