"""What the user, the model and a trained run say about how files are to be read."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


def as_today(step: Callable[..., Any]) -> Callable[..., Any]:
    return step


@dataclass(frozen=True, kw_only=True)
class Reading:
    layout: str | None = None  # A layout's name, or file.py:Name. Left out, it is detected.
    encoding: str | None = None  # Of lists and annotations. Left out, it is detected.
    skip_bad: bool = False  # Unreadable files are listed and left out.
    good_only: bool = False  # The model learns from good parts, so train/ needs no defect.
    classes: tuple[str, ...] = ()  # A trained run's, whose indices the samples must get.
    kinds: tuple[str, ...] | None = None  # Likewise, its kinds of defect.
    # Every step that old runs took differently is called through this; see version_1.py.
    rule: Callable[[Callable[..., Any]], Callable[..., Any]] = as_today
