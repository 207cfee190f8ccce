"""What the user, the model and a trained run say about how files are to be read."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Reading:
    layout: str | None = None  # A layout's name, or file.py:Name. Left out, it is detected.
    encoding: str | None = None  # Of lists and annotations. Left out, it is detected.
    skip_bad: bool = False  # Unreadable files are listed and left out.
    good_only: bool = False  # The model learns from good parts, so train/ needs no defect.
    classes: tuple[str, ...] = ()  # A trained run's, whose indices the samples must get.
    kinds: tuple[str, ...] | None = None  # Likewise, its kinds of defect.
    binary_masks: bool = False  # Every marked pixel is a defect: none has a kind, or is ignored.
    stored_white: bool = False  # A deep TIFF that says "white is zero" is not inverted.
