"""Write data of any layout as sharded TFRecords.

With --runner, it runs on Apache Beam, and all other flags go to Beam.
"""

from __future__ import annotations

from typing import Any

from towers.cli.flags import Parser
from towers.cli.output import Result, format_figures
from towers.config.fields import check_limits
from towers.config.settings import READING, Layer, merge_settings


def add_flags(parser: Parser) -> None:
    parser.passes_on = "beam_args"
    parser.add_argument("--data_dir", required=True, help="a folder or zip")
    parser.add_argument("--output_dir", required=True, help="a new or empty folder")
    parser.add_argument(
        "--kind",
        choices=("classification", "segmentation", "defect"),
        help="by default it follows the layout",
    )
    parser.add_argument("--shard_size", type=int, metavar="N", help="samples a file (default 256)")
    parser.add_argument("--runner", help="a Beam runner; by default, local threads")
    parser.add_settings("as for training", READING)


def run(values: dict[str, Any], typed: list[str]) -> Result:
    check_limits("shard_size", values.get("shard_size", 1), {"least": 1})
    given = {name: values.pop(name) for name in READING if name in values}
    reading = merge_settings([Layer.of(given)]).reading
    from towers.data.tools.prepare import prepare

    manifest = prepare(**values, reading=reading)
    shown = {name: manifest[name] for name in ("kind", "layout", "samples", "notes")}
    shown |= {"shards": len(manifest["shards"]), "output_dir": values["output_dir"]}
    return Result(manifest, format_figures(shown))
