"""Training curves, from the lines of metrics.jsonl."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Mapping

import numpy as np

from towers.tasks.review import Curves


def training_curves(log: bytes, attempts: Mapping[str, int], key_metric: str) -> list[Curves]:
    """`attempts` names the stages that led to the scored weights, each with its attempt."""
    entries = []
    for line in log.splitlines():
        with contextlib.suppress(ValueError):  # A running trainer may be writing the last line.
            entries.append(json.loads(line))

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
