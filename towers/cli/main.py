"""Picks the command, and turns its result or its error into output and an exit status."""

from __future__ import annotations

import contextlib
import importlib
import io
import json
import sys
from collections.abc import Sequence
from types import ModuleType

from towers.cli.flags import Parser
from towers.cli.output import Result, without_nan
from towers.config.fields import refuse_unknown
from towers.errors import TrainingError, UserError
from towers.internals.user_frames import report_on, users_lines
from towers.internals.versions import versions

# Each is a module here with a docstring, `add_flags(parser)` and `run(values, typed)`.
COMMANDS = (
    "data",
    "train",
    "evaluate",
    "predict",
    "crossval",
    "compare",
    "calibrate",
    "check",
    "summary",
    "diagnose",
    "prepare",
    "export",
    "serve",
)


def main(arguments: Sequence[str] | None = None, command: str | None = None) -> int:
    """`command` is given by the scripts that stand for one command."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):  # Names in any script, in any locale.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        if "--version" in arguments:
            print("\n".join(f"{name} {version}" for name, version in versions().items()))
            return 0
        if command is not None:
            return _run(command, ["python", sys.argv[0]], arguments)
        if not arguments or arguments[0] in ("-h", "--help"):
            print(_overview())
            return 0
        refuse_unknown(arguments[:1], COMMANDS, "command")
        return _run(arguments[0], ["towers", arguments[0]], arguments[1:])
    except UserError as error:
        print(
            f"Error: {error}", *map(str.rstrip, users_lines(error)[-1:]), sep="\n", file=sys.stderr
        )
        return 2
    except TrainingError as error:
        print(error, file=sys.stderr)
        return error.exit_status
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    except Exception as error:
        if not (report := report_on(error)):
            raise
        print(report, file=sys.stderr)
        return 1


def parser_of(command: str, program: str = "") -> Parser:
    module = _command(command)
    parser = Parser(program or f"towers {command}", module.__doc__)
    module.add_flags(parser)
    return parser


def _run(command: str, program: list[str], arguments: list[str]) -> int:
    values = parser_of(command, " ".join(program)).parse(arguments)
    as_json = values.pop("json", False)
    with contextlib.redirect_stdout(sys.stderr):  # A model's own prints must not spoil the JSON.
        result: Result = _command(command).run(values, [*program, *arguments])
    if as_json:
        print(json.dumps(without_nan(result.values)))
    elif result.text:
        print(result.text)
    return result.exit_status


def _command(name: str) -> ModuleType:
    return importlib.import_module(f"towers.cli.{name}")


def _overview() -> str:
    lines = [f"  {name:<10}{str(_command(name).__doc__).splitlines()[0]}" for name in COMMANDS]
    return "\n".join(["usage: towers COMMAND [flags], or towers --version", "", *lines])
