"""What a command returns, and how figures are printed."""

from __future__ import annotations

import importlib
import math
import os
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

_WIDEST_MATRIX = 20


@dataclass(frozen=True)
class Result:
    values: Mapping[str, Any]  # For --json.
    text: str  # For people.
    exit_status: int = 0


def import_tensorflow_quietly() -> None:
    """Its C++ start-up lines ignore every log setting. They are shown only if the import fails."""
    if "tensorflow" in sys.modules:
        return
    with tempfile.TemporaryFile() as noise:
        stderr = os.dup(2)
        os.dup2(noise.fileno(), 2)
        try:
            importlib.import_module("tensorflow")
            noise.truncate(0)
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
            noise.seek(0)
            sys.stderr.write(noise.read().decode(errors="replace"))


def format_figures(figures: Mapping[str, Any]) -> str:
    rows: list[tuple[str, str]] = []
    for name, value in figures.items():
        if name in ("notes", "synthetic"):
            continue
        if isinstance(value, Mapping):
            rows += [(f"{name}: {key}", _format(inner)) for key, inner in value.items()]
        elif isinstance(value, list) and value and isinstance(value[0], list):
            rows += _matrix(name, value)
        else:
            rows.append((name, _format(value)))
    width = max(len(name) for name, _ in rows)
    lines = [f"{name:<{width}}  {text}" for name, text in rows]
    return "\n".join([*lines, *(f"Note: {note}" for note in figures.get("notes", ()))])


def without_nan(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, Mapping):
        return {key: without_nan(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [without_nan(inner) for inner in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _format(value: Any) -> str:
    if value is None:
        return "undefined"
    if isinstance(value, tuple):
        return " to ".join(map(_format, value))
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _matrix(name: str, matrix: list[list[Any]]) -> list[tuple[str, str]]:
    if len(matrix) > _WIDEST_MATRIX:
        return [(name, f"{len(matrix)} rows; see --json")]
    width = max(len(_format(cell)) for row in matrix for cell in row)
    lines = [" ".join(f"{_format(cell):>{width}}" for cell in row) for row in matrix]
    return [(name if index == 0 else "", line) for index, line in enumerate(lines)]
