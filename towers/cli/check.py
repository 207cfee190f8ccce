"""Prove that a model takes the same step on N towers as on one device.

Every stage is checked, on 2 towers unless --num_gpus says otherwise. Exits 1 if anything differs.
With --shards every bit must agree, and --precision may be given.
"""

from __future__ import annotations

from typing import Any

from towers.cli.flags import Parser
from towers.cli.output import Result
from towers.config.settings import Layer
from towers.internals.quiet import import_quietly

_SUBJECT = ("model", "data_dir", "unlabelled_dir", "stage", "image_size", "scale", "tile", "seed")
_HARDWARE = ("device", "placement", "shards", "accumulate", "precision", "tf32", "xla", "timeout")


def add_flags(parser: Parser) -> None:
    parser.add_argument("--config", metavar="FILE.toml", help="a run's settings; flags win")
    parser.add_argument("--num_gpus", metavar="N", help="towers to check (default 2)")
    parser.add_argument("--batch_size_per_gpu", metavar="N", help="samples a tower (default 2)")
    parser.add_argument(
        "--finite_differences",
        metavar="false",
        help="also hold each gradient to its loss (default true)",
    )
    parser.add_model_options()
    parser.add_settings("what to check", _SUBJECT)
    parser.add_settings("hardware", _HARDWARE)


def run(values: dict[str, Any], typed: list[str]) -> Result:
    own = {name: values.pop(name) for name in ("config", "finite_differences") if name in values}
    Layer.of(values)  # A bad value is refused before TensorFlow loads.
    import_quietly("tensorflow")
    from towers.checking import make_report

    report = make_report(**own, **values)
    return Result(report.as_dict(), str(report), exit_status=0 if report.passed else 1)
