"""A run's small files: written whole and with a version, and read with their types checked."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import types
import typing
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from towers.config.settings import FORMAT_VERSION, check_format
from towers.data.io import storage
from towers.errors import TrainingError, UserError

Record = TypeVar("Record")
_LARGEST_COUNT = 2**62


def read_bytes(path: str) -> bytes:
    try:
        return storage.read_bytes(path)
    except OSError as error:
        reason = error.strerror or "it does not exist"
        raise UserError(f"Cannot read {path}: {reason}. Check the path.") from None


def write_text(path: str, text: str) -> None:
    with writing(path):
        storage.write_bytes(path, text.encode())


def read_json(path: str) -> dict[str, Any]:
    """Raises ValueError if the file is damaged, and UserError if its format is newer."""
    try:
        content = json.loads(read_bytes(path))
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not isinstance(content, dict) or "format_version" not in content:
        raise ValueError("it has no format_version")
    check_format(content.pop("format_version"), path)
    return content


def write_json(path: str, content: Mapping[str, Any]) -> None:
    write_text(path, json.dumps({"format_version": FORMAT_VERSION, **content}, indent=1) + "\n")


def typed(kind: type[Record], value: Any, name: str = "it") -> Record:
    """`value` from JSON as `kind`, which may nest dataclasses. ValueError names a wrong part."""
    origin, parts = typing.get_origin(kind) or kind, typing.get_args(kind)
    result: Any = value
    if kind is Any or (value is None and type(None) in parts):
        return result
    if origin in (types.UnionType, typing.Union):
        return typed(parts[0], value, name)
    if dataclasses.is_dataclass(kind) and isinstance(value, dict):
        kinds = typing.get_type_hints(kind)
        fields = {key: typed(kinds.get(key, Any), each, key) for key, each in value.items()}
        try:
            return kind(**fields)
        except TypeError:
            raise ValueError(f"{name} lacks a field, or has an unknown one") from None
    if origin is dict and isinstance(value, dict):
        result = {key: typed(parts[1], each, f"{key} of {name}") for key, each in value.items()}
    elif origin in (list, tuple) and isinstance(value, list):
        each_kind = parts if origin is tuple and ... not in parts else parts[:1] * len(value)
        if len(each_kind) != len(value):
            raise ValueError(f"{name} needs {len(parts)} values, not {len(value)}")
        result = [typed(part, each, name) for part, each in zip(each_kind, value, strict=True)]
    elif type(value) not in ((int, float) if kind is float else (kind,)):
        raise ValueError(f"{name} cannot be {json.dumps(value)[:40]}")
    elif type(value) is int and (abs(value) > _LARGEST_COUNT or (kind is int and value < 0)):
        raise ValueError(f"{name} cannot be {str(value)[:40]}")
    return result


@contextlib.contextmanager
def writing(path: str, *other_errors: type[Exception]) -> Iterator[None]:
    failures: tuple[type[Exception], ...] = (OSError, *other_errors)
    try:
        yield
    except storage.Unreachable as error:
        raise TrainingError(
            f"{error} Earlier checkpoints are intact: run the same command again."
        ) from None
    except failures as error:
        reason = str(getattr(error, "message", error)).partition("\n")[0]
        raise TrainingError(
            f"Cannot write {path}; is the disk full or read-only? ({reason}) Earlier checkpoints "
            "are intact: free some space, then run the same command."
        ) from None
