"""A run's small files: written whole and with a version, and read with their types checked."""

from __future__ import annotations

import contextlib
import functools
import json
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, TypeVar, cast

import pydantic

from towers.config.settings import FORMAT_VERSION, check_format
from towers.data.io import storage
from towers.errors import TrainingError, UserError
from towers.internals.plain import plain

Record = TypeVar("Record")
Count = Annotated[int, pydantic.Field(ge=0, le=2**62)]


def read_bytes(path: str) -> bytes:
    try:
        return storage.read_bytes(path)
    except OSError as error:
        reason = error.strerror or "it does not exist"
        raise UserError(f"Cannot read {path}: {reason}. Check the path.") from None


def write_text(path: str, text: str) -> None:
    with writing(path):
        storage.write_bytes(path, text.encode())


def read_json(path: str) -> tuple[dict[str, Any], int]:
    """Returns the content and its version. Raises ValueError if the file is damaged."""
    try:
        content = json.loads(read_bytes(path))
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not isinstance(content, dict) or "format_version" not in content:
        raise ValueError("it has no format_version")
    check_format(version := content.pop("format_version"), path)
    return content, version


def write_json(path: str, content: Mapping[str, Any]) -> None:
    write_text(path, json.dumps({"format_version": FORMAT_VERSION, **content}, indent=1) + "\n")


def typed(kind: type[Record], value: Any) -> Record:
    """Returns a JSON value as `kind`, which may nest dataclasses. ValueError names a wrong part."""
    try:
        return cast(Record, _adapter(cast(Any, kind)).validate_json(json.dumps([value]))[0])
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise ValueError(
            f"{'.'.join(map(str, first['loc'][1:]))}: {first['msg']}".lstrip(": ")
        ) from None
    except TypeError as error:  # From a record's own check.
        raise ValueError(str(error)) from None


@functools.cache
def _adapter(kind: Any) -> pydantic.TypeAdapter[Any]:
    return pydantic.TypeAdapter(tuple[kind], config={"strict": True, "extra": "forbid"})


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


def as_stored(values: Mapping[str, Any], what: str) -> dict[str, Any]:
    try:
        _refuse_other_keys(values)
        return dict(json.loads(json.dumps(plain(values))))
    except TypeError as error:
        raise UserError(f"{what} must be numbers, text, lists and dictionaries: {error}.") from None


def _refuse_other_keys(state: Any) -> None:
    """JSON would turn them into text without a word."""
    if isinstance(state, Mapping) and not all(isinstance(key, str) for key in state):
        raise TypeError(f"the keys {list(state)} are not all text")
    if isinstance(state, Mapping | list | tuple):
        for inner in state.values() if isinstance(state, Mapping) else state:
            _refuse_other_keys(inner)
