"""What a command returns, and how figures are printed."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

_WIDEST_MATRIX = 20


@dataclass(frozen=True)
class Result:
    values: Mapping[str, Any]  # For --json.
    text: str  # For people.
    exit_status: int = 0


def format_figures(figures: Mapping[str, Any]) -> str:
    rows: list[tuple[str, str]] = []
    for name, value in figures.items():
        if name in ("notes", "synthetic"):
            continue
        if isinstance(value, Mapping):
            rows += [(f"{name}: {key}", format_value(inner)) for key, inner in value.items()]
        elif isinstance(value, list) and value and isinstance(value[0], list):
            rows += _matrix(name, value)
        else:
            rows.append((name, format_value(value)))
    width = max(len(name) for name, _ in rows)
    lines = [f"{name:<{width}}  {text}" for name, text in rows]
    return "\n".join([*lines, *(f"Note: {note}" for note in figures.get("notes", ()))])


def format_table(columns: Sequence[Mapping[str, Any]]) -> str:
    """A row for each name that any column has."""
    names = dict.fromkeys(name for column in columns for name in column)
    rows = [[name, *(_cell(column.get(name)) for column in columns)] for name in names]
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _cell(value: Any) -> str:
    if isinstance(value, list | tuple):
        return ",".join(map(_cell, value)) or "none"
    return "-" if value is None else format_value(value)


def without_nan(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: without_nan(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [without_nan(inner) for inner in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def format_value(value: Any) -> str:
    if value is None:
        return "undefined"
    if isinstance(value, Mapping):
        return ", ".join(f"{name} {format_value(inner)}" for name, inner in value.items())
    if isinstance(value, tuple):
        return " to ".join(map(format_value, value))
    if isinstance(value, float) and 0.9995 <= value < 1 - 1e-9:  # Or it would be shown as 1.
        return f"{value:.{min(1 - math.floor(math.log10(1 - value)), 9)}f}"
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _matrix(name: str, matrix: list[list[Any]]) -> list[tuple[str, str]]:
    if len(matrix) > _WIDEST_MATRIX:
        return [(name, f"{len(matrix)} rows; see --json")]
    width = max(len(format_value(cell)) for row in matrix for cell in row)
    lines = [" ".join(f"{format_value(cell):>{width}}" for cell in row) for row in matrix]
    return [(name if index == 0 else "", line) for index, line in enumerate(lines)]
