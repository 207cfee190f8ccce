"""Train a model's stages. The same command resumes."""

from __future__ import annotations

import shlex
from typing import Any

from towers.cli import export
from towers.cli.flags import Parser
from towers.cli.output import Result
from towers.config.fields import settings_of
from towers.config.settings import Layer, Settings
from towers.internals.quiet import import_quietly
from towers.stage import Stage


def add_flags(parser: Parser) -> None:
    parser.add_argument("--export_dir", metavar="DIR", help="export a SavedModel at the end")
    add_training_flags(parser)


def add_training_flags(parser: Parser) -> None:
    parser.add_argument("--config", metavar="FILE.toml", help="the same settings; flags win")
    parser.add_argument(
        "--hook",
        action="append",
        metavar="FILE.py:NAME",
        help="call this after each step; may be repeated. Built in: mlflow",
    )
    parser.add_model_options()
    parser.add_settings("the run", settings_of(Settings))
    parser.add_settings("each stage being run (defaults are the model's)", settings_of(Stage))


def run(values: dict[str, Any], typed: list[str]) -> Result:
    config, export_dir = values.pop("config", None), values.pop("export_dir", None)
    hooks = values.pop("hook", [])
    Layer.of(values)  # A bad value is refused before TensorFlow loads.
    import_quietly("tensorflow")
    from towers.config.resolution import given_layers, new_job
    from towers.exporting.buckets import export_folder
    from towers.exporting.export import export_run
    from towers.training.stages import Commands, train_job

    job, dataset = new_job(None, given_layers(None, config, values))
    exports = export_dir is not None and job.placement.host.index == 0
    if exports:
        with export_folder(export_dir, "savedmodel"):
            pass  # It is checked now, and not after hours of training.
    other_flags = shlex.join(_without_stage(typed)).replace("{", "{{").replace("}", "}}")
    commands = Commands(shlex.join(typed), other_flags + " --stage {stage}")
    summary = train_job(job, dataset, hooks, commands)
    evaluate = "towers evaluate" if typed[0] == "towers" else "python evaluate.py"
    steps = [f"{evaluate} --model_dir {shlex.quote(job.folder.path)}"]
    usual = [name for name, stage in job.stages.items() if not stage.optional]
    if unfinished := job.settings.stage in usual[:-1]:
        following = usual[usual.index(job.settings.stage) + 1]
        steps.insert(0, commands.train_stage.format(stage=following))
    text = "Next: " + "\n  or: ".join(steps)
    if not exports:
        return Result(summary, text)
    # A server takes up each new version, so a restarted job must not publish anything by the way.
    if unfinished:
        return Result(summary, f"Not exported, since the stage {following} remains.\n{text}")
    if not (written := export_run(job.folder.path, export_dir, once=True)):
        return Result(summary, f"Not exported, since {export_dir} has had these weights.\n{text}")
    exported = export.report(written)
    return Result(summary | {"export": exported.values}, f"{exported.text}\n{text}")


def _without_stage(words: list[str]) -> list[str]:
    return [
        word
        for before, word in zip(["", *words], words, strict=False)
        if "--stage" not in (before, word.partition("=")[0])
    ]
