"""Score a trained run, on any number of towers."""

from __future__ import annotations

from typing import Any

from towers.cli.flags import Parser
from towers.cli.output import Result, format_figures
from towers.config.settings import EVALUATION, Layer
from towers.internals.quiet import import_quietly


def add_flags(parser: Parser) -> None:
    parser.add_stored_run()
    parser.add_argument(
        "--split", choices=("train", "val", "test", "all"), help="by default test, else val"
    )
    parser.add_argument(
        "--report",
        nargs="?",
        const=True,
        metavar="FILE",
        help="also write an HTML page; by default report.html in the run's folder",
    )
    parser.add_settings("data, the decision, and hardware", EVALUATION)


def run(values: dict[str, Any], typed: list[str]) -> Result:
    Layer.of({name: values[name] for name in EVALUATION if name in values})  # Refuses bad values.
    import_quietly("tensorflow")
    from towers.api import evaluate

    figures = evaluate(**values)
    return Result(figures, format_figures(figures))
