"""Finds a model class or a hook from a reference, and a reference for a class."""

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

from towers.errors import UserError
from towers.fields import refuse_unknown
from towers.model import Model

_FILE_MODULE = "towers_model_"
_importing: list[str] = []


def built_in_models() -> dict[str, str]:
    return dict(importlib.import_module("towers.models").BUILT_IN)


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


def load_model_class(reference: str) -> type[Model]:
    found, (where, _, name) = find(reference, built_in_models(), "model"), reference.rpartition(":")
    if not (isinstance(found, type) and issubclass(found, Model)):
        raise UserError(
            f"{where} has no subclass of towers.Model named {name!r} at its top level. A model "
            "that was defined in a notebook or a function is opened with "
            "towers.evaluate(model_dir, model=...)."
        )
    return found


def reference_to(cls: type[Model]) -> str:
    """A reference that finds `cls` again from any working directory, where there is one."""
    dotted = f"{cls.__module__}:{cls.__qualname__}"
    for name, reference in built_in_models().items():
        if reference == dotted:
            return name
    module = sys.modules.get(cls.__module__)
    file = getattr(module, "__file__", None)
    if file and not getattr(module, "__package__", ""):
        return f"{Path(file).resolve()}:{cls.__qualname__}"
    return dotted


def short_name(reference: str) -> str:
    return reference.rpartition(":")[2].rpartition(".")[2]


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
