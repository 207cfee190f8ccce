"""List a model's shapes, parameters and FLOPs by scope."""

from __future__ import annotations

from typing import Any

from towers.cli.flags import Parser
from towers.cli.output import Result
from towers.internals.quiet import import_quietly

_SUBJECT = ("model", "model_dir", "data_dir", "stage", "image_size", "scale", "tile")


def add_flags(parser: Parser) -> None:
    parser.add_argument("--config", metavar="FILE.toml", help="a run's settings; flags win")
    parser.add_argument("--depth", metavar="N", help="levels of scopes to tell apart (default 2)")
    parser.add_model_options()
    parser.add_settings("the model and its input", _SUBJECT)


def run(values: dict[str, Any], typed: list[str]) -> Result:
    import_quietly("tensorflow")
    from towers.checking import summary

    found = summary(values.pop("model", None), **values)
    return Result(found.as_dict(), str(found))
