"""Serve the newest export in a folder, with TensorFlow Serving's REST protocol."""

from __future__ import annotations

from typing import Any

from towers.cli.flags import Parser
from towers.cli.output import Result


def add_flags(parser: Parser) -> None:
    parser.add_argument("--export_dir", required=True, metavar="DIR")


def run(values: dict[str, Any], typed: list[str]) -> Result:
    raise NotImplementedError
