"""Write a trained run as the next version in a folder, for TensorFlow Serving or ONNX Runtime."""

from __future__ import annotations

import shlex
from typing import Any

from towers.cli.flags import Parser
from towers.cli.output import Result
from towers.config.settings import DECISION, Layer
from towers.internals.quiet import import_quietly


def add_flags(parser: Parser) -> None:
    parser.add_stored_run()
    parser.add_argument(
        "--export_dir", required=True, metavar="DIR", help="versions go into DIR/1, DIR/2, ..."
    )
    parser.add_argument("--format", choices=("savedmodel", "onnx"), help="by default savedmodel")
    parser.add_argument(
        "--optimize_for",
        choices=("cpu", "gpu"),
        help="where the SavedModel should be fastest (default cpu); it runs on either",
    )
    parser.add_argument(
        "--precision",
        choices=("float32", "bfloat16"),
        help="of an ONNX export's backbone; bfloat16 is first tried on the validation pictures",
    )
    parser.add_argument(
        "--data_dir", dest="data", metavar="DIR", help="where those are now, if they have moved"
    )
    parser.add_argument(
        "--force", action="store_true", help="publish a run that is unfinished or unsound"
    )
    parser.add_settings("the decision", DECISION)


def run(values: dict[str, Any], typed: list[str]) -> Result:
    Layer.of({name: values[name] for name in DECISION if name in values})  # Refuses bad values.
    import_quietly("tensorflow")
    from towers.exporting.export import export_run

    return report(export_run(values.pop("model_dir", None), **values))


def report(export: dict[str, Any]) -> Result:
    lines = [
        *(f"Note: {note}" for note in export["notes"]),
        "Exported step {step} of the stage {stage} as version {version}, in {path}. Its outputs "
        "differ from the checkpoint's by at most {difference:.1g}.".format(**export),
    ]
    if "://" not in export["export_dir"]:
        lines.append(f"Next: towers serve --export_dir {shlex.quote(export['export_dir'])}")
    return Result(export, "\n".join(lines))
