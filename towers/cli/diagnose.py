"""Check the promise on this machine's GPUs, measure how they scale, and write one report.

Attach the report to a bug. It holds no images, but its logs name your paths and classes.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from towers.cli.flags import Parser
from towers.cli.output import Result
from towers.config.fields import check_limits, convert
from towers.config.settings import Layer
from towers.errors import UserError
from towers.internals.quiet import import_quietly

_SETTINGS = ("model", "data_dir", "image_size", "batch_size_per_gpu", "device", "precision", "tf32")


def add_flags(parser: Parser) -> None:
    parser.add_argument("--report", metavar="FILE", help="default towergrad-diagnosis.md")
    parser.add_argument("--num_gpus", metavar="N", help="the most to try (default all, or 2 CPUs)")
    parser.add_argument("--steps", metavar="N", help="of each timed training (default 30)")
    parser.add_model_options()
    parser.add_settings("what to run", _SETTINGS)


def run(values: dict[str, Any], typed: list[str]) -> Result:
    path = Path(values.pop("report", "towergrad-diagnosis.md"))
    steps = convert("steps", values.pop("steps", 30), int)
    check_limits("steps", steps, {"least": 2})  # The first is not timed.
    if path.exists() or not path.parent.is_dir():
        problem = "exists already" if path.exists() else "is in no folder that exists"
        raise UserError(f"{path} {problem}. Give another --report.")
    layer = Layer.of(values)  # A bad value is refused before TensorFlow loads.
    import_quietly("tensorflow")
    from towers.checking.diagnosis import diagnose

    diagnosis = diagnose(layer, steps)
    path.write_text(diagnosis.as_markdown(), "utf-8")
    text = f"{diagnosis.summary()}\n\nWrote {path}."
    return Result(diagnosis.as_dict() | {"report": str(path)}, text, int(not diagnosis.passed))
