"""Brings what an earlier release stored to today's format. Nothing else knows a run's version.

A migration changes documents in memory, as they are read, so a run may be read-only. The next
`train` writes them. A field that a version merely lacks needs none: its default is what was done.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

Document = dict[str, Any]

_SEGDECNET = {"width", "features", "decision_weight"}  # The options that it has always had.
_FIRST_WITH_CONVENTIONS = 5


def _from_version_1(conventions: Document, options: Collection[str]) -> None:
    conventions |= {"moving": ["image", "mask"], "outer_norms": True}


def _from_version_2(conventions: Document, options: Collection[str]) -> None:
    if set(options) >= _SEGDECNET:
        conventions["options"] = {"hard_cells": 0, "outlines": False}


_OF_THE_MODEL = {1: _from_version_1, 2: _from_version_2}


def migrated_facts(
    facts: Document,
    version: int,
    began_in: Callable[[], int],
    options: Callable[[], Collection[str]],
) -> Document:
    """Takes run.json. A later release may have resumed the run, so its beginning counts."""
    if version >= _FIRST_WITH_CONVENTIONS:
        return facts
    conventions: Document = {"stored_white": True}
    if not facts.get("stores_split"):  # Versions 1 and 2.
        conventions |= {"top_bits": True, "binary_masks": True}
        first = began_in()
        for last, migrate in _OF_THE_MODEL.items():
            if first <= last:
                migrate(conventions, options())
    return {"stores_split": False, **facts, "conventions": conventions}
