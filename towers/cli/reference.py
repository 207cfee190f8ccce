"""Prints the manual's page of all flags. `make flags` saves it."""

from __future__ import annotations

import argparse

from towers.cli.main import COMMANDS, parser_of
from towers.internals.other_names import flags_of

_TOP = """\
# Commands and flags

`make flags` writes this page from the parser, so it says what `towers COMMAND --help` says.

`python train.py` and `python evaluate.py` are `towers train` and `towers evaluate`. A flag takes
dashes as well as underscores. Every command takes `--json`, which prints one object on stdout and
all else on stderr. `towers --version` prints the versions of towergrad and its main libraries.

| exit status | meaning |
| --- | --- |
| 0 | the command did its work |
| 1 | it could not go on, a check failed, or some files could not be scored |
| 2 | a flag, a file or a model is wrong; the message says what to change |
| 130, 143 | it was stopped by Ctrl-C or SIGTERM |"""


def page() -> str:
    """A flag that several commands share is described under the first of them."""
    parts, first_in = [_TOP], dict[str, str]()
    for command in sorted(COMMANDS, key=lambda name: name != "train"):
        parser = parser_of(command)
        parts += [f"## towers {command}", str(parser.description).strip()]
        shared: dict[str, list[str]] = {}
        tables: dict[str, list[str]] = {}
        for group, action in flags_of(parser):
            if action.dest in ("help", "json"):
                continue
            if first_in.setdefault(row := _row(action), command) == command:
                tables.setdefault(f"for {group}" if group else "flag", []).append(row)
            else:
                shared.setdefault(first_in[row], []).append(f"`{action.option_strings[0]}`")
        for title, rows in tables.items():
            parts.append("\n".join([f"| {title} | meaning |", "| --- | --- |", *rows]))
        parts += [
            f"As for [`{other}`](#towers-{other}): {', '.join(flags)}."
            for other, flags in shared.items()
        ]
    return "\n\n".join(parts) + "\n"


def _row(action: argparse.Action) -> str:
    value = "/".join(action.choices or ()) or str(action.metavar or action.dest.upper())
    forms: dict[object, str] = {0: "", "?": f"[{value}]", "+": f"{value}..."}
    value = forms.get(action.nargs, value)
    usage = " ".join(filter(None, [*action.option_strings, value]))
    text = str(action.help).replace("%%", "%").replace("|", r"\|")
    return f"| `{usage}` | {text}{'; required' if action.required else ''} |"


if __name__ == "__main__":
    print(page(), end="")
