"""Write a trained run as the next version in a folder, for TensorFlow Serving or ONNX Runtime."""

from __future__ import annotations

import shlex
from typing import Any

from towers.cli.flags import Parser
from towers.cli.output import Result, import_tensorflow_quietly


def add_flags(parser: Parser) -> None:
    parser.add_stored_run()
    parser.add_argument(
        "--export_dir", required=True, metavar="DIR", help="versions go into DIR/1, DIR/2, ..."
    )
    parser.add_argument("--format", choices=("savedmodel", "onnx"), help="by default savedmodel")


def run(values: dict[str, Any], typed: list[str]) -> Result:
    import_tensorflow_quietly()
    from towers.exporting.export import export_job
    from towers.running.job import stored_job

    job = stored_job(values.pop("model_dir", None), values.pop("model", None), {})
    return report(export_job(job, **values))


def report(export: dict[str, Any]) -> Result:
    lines = [
        *export["notes"],
        f"Exported {export['path']}, within {export['difference']:.1g} of the checkpoint.",
    ]
    if export["format"] == "savedmodel":
        lines.append(f"Next: towers serve --export_dir {shlex.quote(export['export_dir'])}")
    return Result(export, "\n".join(lines))
