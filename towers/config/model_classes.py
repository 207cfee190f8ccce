"""Finds a model class or a hook from a reference, and a reference for a class."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from pathlib import Path

from towers.config.references import find
from towers.errors import UserError
from towers.model import Model


def built_in_models() -> dict[str, str]:
    return dict(importlib.import_module("towers.models").BUILT_IN)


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
