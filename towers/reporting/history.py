"""Training curves, from the lines of metrics.jsonl."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from towers.internals.console import log
from towers.runs.documents import Count, typed
from towers.tasks.review import Curves


def training_curves(
    lines_of_log: bytes, attempts: Mapping[str, int], key_metric: str
) -> list[Curves]:
    """`attempts` names the stages that led to the scored weights, each with its attempt."""
    entries, damaged = [], []
    for number, line in enumerate(
        lines_of_log.split(b"\n")[:-1], 1
    ):  # The last may be half written.
        try:
            entries.append(_checked(json.loads(line), key_metric))
        except (ValueError, RecursionError):
            damaged.append(number)
    if damaged:
        log.warning(
            f"The curves leave out damaged lines of metrics.jsonl, first line {damaged[0]}."
        )

    def series(figure: str, **parts: tuple[str, str]) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        lines = {}
        for name, (stage, split) in parts.items():
            points = [
                (entry["step"], entry[figure])
                for entry in entries
                if (entry["stage"], entry["attempt"]) == (stage, attempts[stage])
                and entry["split"] == split
                and entry.get(figure) is not None
            ]
            if points:
                steps, values = np.transpose(points)
                lines[name] = (steps, values)
        return lines

    charts = [
        Curves(
            f"Loss in stage {stage}",
            "Training loss is that of single batches, so it is noisy.",
            axes=("step", "loss"),
            lines=series("loss", training=(stage, "train"), validation=(stage, "val")),
        )
        for stage in attempts
    ]
    if key_metric != "loss":
        lines = series(key_metric, **{f"stage {stage}": (stage, "val") for stage in attempts})
        caption = "This figure picks the best checkpoint."
        charts.append(
            Curves(f"Validation: {key_metric}", caption, axes=("step", key_metric), lines=lines)
        )
    return [chart for chart in charts if chart.lines]


def _checked(line: Any, key_metric: str) -> dict[str, Any]:
    entry = typed(dict[str, Any], line)
    kinds: dict[str, Any] = {"stage": str, "attempt": Count, "step": Count, "split": str}
    kinds.update(dict.fromkeys(("loss", key_metric), float | None))
    return {name: typed(kind, entry.get(name)) for name, kind in kinds.items()}
