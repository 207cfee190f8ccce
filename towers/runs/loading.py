"""Finds a model class from a reference, and a reference for a class."""

from __future__ import annotations

import hashlib
import importlib
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType

from towers.errors import UserError
from towers.fields import refuse_unknown
from towers.model import Model

_FILE_MODULE = "towers_model_"
_importing: list[str] = []


def built_in_models() -> dict[str, str]:
    return dict(importlib.import_module("towers.models").BUILT_IN)


def load_model_class(reference: str) -> type[Model]:
    """`reference` is a built-in model's name, `file.py:Name` or `module:Name`."""
    if ":" not in reference:
        known = [*built_in_models(), "file.py:Name", "module:Name"]
        refuse_unknown([reference], known, "model")
        reference = built_in_models()[reference]
    where, _, name = reference.rpartition(":")
    _importing.append(where)
    try:
        module = _import_file(Path(where)) if where.endswith(".py") else _import_module(where)
    finally:
        _importing.pop()
    found = getattr(module, name, None)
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


def _import_file(path: Path) -> ModuleType:
    path = path.expanduser().resolve()
    if not path.is_file():
        raise UserError(f"There is no model file {path}. Pass --model FILE.py:Name.")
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


def _import_module(name: str) -> ModuleType:
    _search(os.getcwd())
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise UserError(
            f"There is no module {name!r}. Run from the folder that holds it, add that folder to "
            "PYTHONPATH, or pass --model FILE.py:Name."
        ) from None


def _search(folder: str) -> None:
    if folder not in sys.path:
        sys.path.append(folder)
