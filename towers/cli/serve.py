"""Serve the newest export in a folder, with TensorFlow Serving's REST protocol."""

from __future__ import annotations

from typing import Any

from towers.cli.flags import Parser
from towers.cli.output import Result
from towers.config.fields import settings_of
from towers.internals.console import log
from towers.internals.quiet import import_quietly
from towers.serving.options import Options


def add_flags(parser: Parser) -> None:
    parser.add_argument(
        "--export_dir", required=True, metavar="DIR", help="holds the versions DIR/1, DIR/2, ..."
    )
    for name, field in settings_of(Options).items():
        default = "" if field.default is None else f" (default {field.default})"
        metavar = name.upper() if field.type in ("str", "str | None") else "N"
        parser.add_argument(f"--{name}", metavar=metavar, help=field.metadata["help"] + default)


def run(values: dict[str, Any], typed: list[str]) -> Result:
    export_dir = values.pop("export_dir")
    options = Options(**values)
    import_quietly("tensorflow")
    from towers.serving.server import open_server

    with open_server(export_dir, options) as server:
        log.info(f"Serving version {server.version} at {server.url}/v1/models/{server.name}")
        log.info(f"Ready. To try an image, open {server.url}/ in a browser.")
        server.run()
    return Result({"url": server.url, "name": server.name}, "")
