"""Train and test on each fold in turn, and pool the test scores. The same command resumes."""

from __future__ import annotations

import shlex
from typing import Any

from towers.cli import train
from towers.cli.flags import Parser
from towers.cli.output import Result, format_figures
from towers.config.fields import check_limits
from towers.config.settings import Layer
from towers.errors import UserError
from towers.internals.quiet import import_quietly


def add_flags(parser: Parser) -> None:
    parser.add_argument(
        "--folds", type=int, metavar="N", help="make N folds (default 3), without a --folds_file"
    )
    train.add_training_flags(parser)


def run(values: dict[str, Any], typed: list[str]) -> Result:
    if "fold" in values or {"folds", "folds_file"} <= set(values):
        raise UserError("crossval runs every fold: give --folds or --folds_file, and no --fold.")
    config, folds = values.pop("config", None), values.pop("folds", 3)
    check_limits("folds", folds, {"least": 2})
    hooks = values.pop("hook", [])
    Layer.of(values)  # A bad value is refused before TensorFlow loads.
    import_quietly("tensorflow")
    from towers.config.resolution import given_layers
    from towers.training.crossval import cross_validate
    from towers.training.stages import Commands

    commands = Commands(shlex.join(typed), "this command with --stage {stage}")
    pooled = cross_validate(given_layers(None, config, values), folds, commands, hooks)
    each = {
        f"fold {fold['fold']}": {name: fold[name] for name in ("samples", pooled["key_metric"])}
        for fold in pooled["folds"]
    }
    shown = {name: value for name, value in pooled.items() if name not in ("folds", "key_metric")}
    return Result(pooled, format_figures(each | shown))
