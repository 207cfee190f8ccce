"""Finds a user's object from a reference such as `file.py:Name`."""

from __future__ import annotations

import hashlib
import importlib
import importlib.util
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from towers.config.fields import refuse_unknown
from towers.errors import UserError

_FILE_MODULE = "towers_model_"
_importing: list[str] = []


def find(reference: str, built_in: Mapping[str, str], what: str) -> Any:
    """By a built-in's name, `file.py:Name` or `module:Name`. None if Name is not there."""
    if ":" not in reference:
        refuse_unknown([reference], [*built_in, "file.py:Name", "module:Name"], what)
    where, _, name = built_in.get(reference, reference).rpartition(":")
    _importing.append(where)
    try:
        is_file = where.endswith(".py")
        module = _import_file(Path(where), what) if is_file else _import_module(where, what)
    finally:
        _importing.pop()
    return getattr(module, name, None)


def refuse_work_on_import() -> None:
    """Opening a run imports its model's file, which must not start that training again."""
    if _importing:
        raise UserError(
            f"{_importing[-1]} trains or evaluates as soon as it is imported. Put those calls "
            'under `if __name__ == "__main__":`.'
        )


def _import_file(path: Path, what: str) -> ModuleType:
    path = path.expanduser().resolve()
    if not path.is_file():
        raise UserError(f"There is no {what} file {path}. Pass --{what} FILE.py:Name.")
    name = _FILE_MODULE + hashlib.sha1(bytes(path) + path.read_bytes()).hexdigest()[:12]
    if name not in sys.modules:
        _search(str(path.parent))  # So that it can import its neighbours.
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _import_module(name: str, what: str) -> ModuleType:
    _search(os.getcwd())
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise UserError(
            f"There is no module {name!r}. Run from the folder that holds it, add that folder to "
            f"PYTHONPATH, or pass --{what} FILE.py:Name."
        ) from None


def _search(folder: str) -> None:
    if folder not in sys.path:
        sys.path.append(folder)
