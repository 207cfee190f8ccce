"""Flags, made from the settings' own declarations."""

from __future__ import annotations

import argparse
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

from towers.config.fields import settings_of, types_of, unknown
from towers.config.settings import Settings
from towers.errors import UserError
from towers.internals.other_names import allow_negative_values, flags_of
from towers.stage import Stage

_METAVARS = {int: "N", int | None: "N", float: "X", float | None: "X"}


class Parser(argparse.ArgumentParser):
    """Flags that are not given stay out of the result, so that other layers can fill them in."""

    passes_on = ""  # If set, unknown flags are no error, and are listed under this key.

    def __init__(self, prog: str, description: str | None) -> None:
        super().__init__(
            prog,
            "%(prog)s [flags]",
            description,
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,
        )
        allow_negative_values(self)
        self.add_argument(
            "--json", action="store_true", help="one JSON object on stdout, all else on stderr"
        )

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See {self.prog} --help.")

    def parse(self, arguments: Sequence[str]) -> dict[str, Any]:
        spelled = {_with_underscores(argument): argument for argument in arguments}
        namespace, others = self.parse_known_args(list(map(_with_underscores, arguments)))
        if self.passes_on:
            return vars(namespace) | {self.passes_on: [spelled[word] for word in others]}
        flags = [flag for _, action in flags_of(self) for flag in action.option_strings]
        for argument in others:
            text = unknown(argument.partition("=")[0], flags, "flag")
            raise UserError(f"{text} See {self.prog} --help.")
        values = vars(namespace)
        if "set" in values:
            values["set"] = dict(values["set"])
        return values

    def add_settings(self, title: str, names: Iterable[str]) -> None:
        group = self.add_argument_group(title)
        for name in names:
            record = Settings if name in settings_of(Settings) else Stage
            field, kind = settings_of(record)[name], types_of(record)[name]
            if field.metadata.get("choices") == ():  # Only Python can give it.
                continue
            words = [field.metadata["help"], ", ".join(field.metadata.get("choices", ()))]
            text = ": ".join(filter(None, words))
            if record is Settings and str(field.default) not in ("None", "()", "False"):
                text += f" (default {str(field.default).lower()})"
            switch: dict[str, Any] = {"nargs": "?", "const": "true"} if kind is bool else {}
            # The last word of a long name says enough: --data_dir DIR.
            word = "RUN" if name == "init_from" else name.rpartition("_")[2].upper()
            metavar = "false" if kind is bool else _METAVARS.get(kind, word)
            group.add_argument(f"--{name}", help=text, metavar=metavar, **switch)

    def add_model_options(self) -> None:
        self.add_argument(
            "--set",
            action="append",
            type=_key_and_value,
            metavar="KEY=VALUE",
            help="one of the model's own options; may be repeated",
        )
        self.add_argument(
            "--pretrained",
            metavar="NAME",
            help="auto, a Hugging Face name or a safetensors file, or for a defect model several "
            "between commas; short for --set pretrained=NAME",
        )

    def add_stored_run(self) -> None:
        self.add_argument("--model_dir", help="the run's folder; by default the newest in runs/")
        self.add_argument("--model", help="where the run's model is now, if its file has moved")
        self.add_argument(
            "--checkpoint", choices=("best", "last"), help="by default the best on validation data"
        )


def _with_underscores(argument: str) -> str:
    if not argument.startswith("--"):
        return argument
    name, equals, value = argument[2:].partition("=")
    return f"--{name.replace('-', '_')}{equals}{value}"


def _key_and_value(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected KEY=VALUE, got {text!r}")
    return key.strip(), value
