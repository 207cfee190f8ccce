"""File operations on local paths and on URLs. Only a URL, such as gs://, loads TensorFlow."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import IO, Any

from towers.errors import UserError


def is_url(path: str) -> bool:
    return "://" in path


def _gfile(operation: str, *arguments: str) -> Any:
    import tensorflow as tf

    try:
        return getattr(tf.io.gfile, operation)(*arguments)
    except tf.errors.OpError as error:
        raise UserError(f"{arguments[0]} cannot be reached: {error.message}") from error


def exists(path: str) -> bool:
    return _gfile("exists", path) if is_url(path) else os.path.exists(path)


def is_folder(path: str) -> bool:
    return _gfile("isdir", path) if is_url(path) else os.path.isdir(path)


def size(path: str) -> int:
    return _gfile("stat", path).length if is_url(path) else os.path.getsize(path)


def open_file(path: str, mode: str = "rb") -> IO[bytes]:
    return _gfile("GFile", path, mode) if is_url(path) else open(path, mode)


def make_folder(path: str) -> None:
    if is_url(path):
        _gfile("makedirs", path)
    else:
        os.makedirs(path, exist_ok=True)


def remove(path: str) -> None:
    if is_url(path):
        _gfile("remove", path)
    else:
        os.remove(path)


def rename(path: str, target: str) -> None:
    if is_url(path):
        _gfile("rename", path, target)
    else:
        os.rename(path, target)


def children(folder: str) -> list[str]:
    try:
        names = _gfile("listdir", folder) if is_url(folder) else os.listdir(folder)
    except OSError as error:
        raise UserError(f"{folder} cannot be listed: {error.strerror}.") from error
    return [name.strip("/") for name in names]


def walk(folder: str, _above: tuple[str, ...] = ()) -> Iterator[str]:
    """The relative paths of the files below a folder, through links but not hidden folders."""
    real = folder if is_url(folder) else os.path.realpath(folder)
    if real in _above:  # A link back to a folder above it.
        return
    for child in children(folder):
        path = os.path.join(folder, child)
        if not is_folder(path):
            yield child
        elif not child.startswith("."):
            yield from (f"{child}/{name}" for name in walk(path, (*_above, real)))
