"""What argparse and fsspec do not make public. Any release may change it, so each has a test."""

from __future__ import annotations

import argparse
import re
from collections.abc import Iterator
from typing import Any


def flags_of(parser: argparse.ArgumentParser) -> Iterator[tuple[str | None, argparse.Action]]:
    """Yields each with the title of its group, or None if it is in none."""
    for group in parser._action_groups:
        title = None if group in (parser._optionals, parser._positionals) else group.title
        yield from ((title, action) for action in group._group_actions)


def allow_negative_values(parser: argparse.ArgumentParser) -> None:
    """Lets -5:5 be a value too, and not only a plain number."""
    parser._negative_number_matcher = re.compile(r"-\.?\d")


def as_listed(system: Any, path: str) -> str:
    """Returns the path in the form that this file system's listings have."""
    return str(system._strip_protocol(path)).rstrip("/")
