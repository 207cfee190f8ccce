"""Score unlabelled images with a trained run."""

from __future__ import annotations

from typing import Any

from towers.cli.flags import Parser
from towers.cli.output import Result, format_figures, import_tensorflow_quietly


def add_flags(parser: Parser) -> None:
    parser.add_argument("inputs", nargs="*", metavar="FILE_OR_FOLDER")
    parser.add_stored_run()


def run(values: dict[str, Any], typed: list[str]) -> Result:
    import_tensorflow_quietly()
    from towers import api

    summary = api.predict(**values)
    return Result(summary, format_figures(summary))
