"""Fit a defect model's threshold on newly labelled pictures. It trains nothing."""

from __future__ import annotations

from typing import Any

from towers.cli.flags import Parser
from towers.cli.output import Result, format_figures
from towers.config.settings import CALIBRATION, Layer
from towers.internals.quiet import import_quietly


def add_flags(parser: Parser) -> None:
    parser.add_stored_run()
    parser.add_settings("data, the aim, and hardware", CALIBRATION)


def run(values: dict[str, Any], typed: list[str]) -> Result:
    Layer.of({name: values[name] for name in CALIBRATION if name in values})  # Refuses bad values.
    import_quietly("tensorflow")
    from towers.api import calibrate

    result = calibrate(values.pop("model_dir", None), **values)
    shown = {name: value for name, value in result.items() if name != "earlier_thresholds"}
    return Result(result, f"{format_figures(shown)}\nExport the run to publish this threshold.")
