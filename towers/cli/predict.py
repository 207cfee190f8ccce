"""Score unlabelled images: a CSV with a row a file, another with a row a defect, and overlays.

Exits 1 if a file could not be scored; the others still are.
"""

from __future__ import annotations

from typing import Any

from towers.cli.flags import Parser
from towers.cli.output import Result, format_figures
from towers.config.settings import PREDICTION, Layer
from towers.internals.quiet import import_quietly


def add_flags(parser: Parser) -> None:
    parser.usage = "%(prog)s FILE_OR_FOLDER... [flags]"
    parser.add_argument(
        "images", nargs="*", metavar="FILE_OR_FOLDER", help="images, or folders or zips of them"
    )
    parser.add_argument("--data_dir", help="another way to name a folder of images")
    parser.add_argument(
        "--output_dir", help="by default predictions, or predictions-2 and so on if that exists"
    )
    parser.add_argument(
        "--annotations",
        choices=("coco", "labelme"),
        help="also write the defects for a labelling tool, with copies of the pictures",
    )
    parser.add_stored_run()
    parser.add_settings("the decision, and hardware", PREDICTION)


def run(values: dict[str, Any], typed: list[str]) -> Result:
    Layer.of({name: values[name] for name in PREDICTION if name in values})  # Refuses bad values.
    import_quietly("tensorflow")
    from towers.api import predict

    summary = predict(**values)
    shown = dict(summary)
    shown["files not scored"] = failed = len(shown.pop("failed"))
    return Result(summary, format_figures(shown), exit_status=min(failed, 1))
