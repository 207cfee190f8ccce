"""Small files on any file system that tf.io.gfile reaches."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator, Mapping
from typing import Any

import tensorflow as tf

from towers.errors import TrainingError, UserError
from towers.runs.settings import FORMAT_VERSION, check_format

gfile = tf.io.gfile


def is_local(path: str) -> bool:
    return "://" not in path


def absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path)) if is_local(path) else path


def read_bytes(path: str) -> bytes:
    try:
        with gfile.GFile(path, "rb") as file:
            return bytes(file.read())
    except tf.errors.OpError as error:
        raise UserError(f"Cannot read {path}: {error.message}. Check the path.") from None


def write_text(path: str, text: str) -> None:
    """A reader sees the old file or the new one, never a part."""
    with writing(path):
        with gfile.GFile(path + ".partial", "wb") as file:
            file.write(text.encode())
        if is_local(path):  # Or a power cut could leave the new name with no content.
            with open(path + ".partial", "rb+") as written:
                os.fsync(written.fileno())
        gfile.rename(path + ".partial", path, overwrite=True)


def read_json(path: str) -> dict[str, Any]:
    """Raises ValueError if the file is damaged, and UserError if its format is newer."""
    content = json.loads(read_bytes(path))
    if not isinstance(content, dict) or "format_version" not in content:
        raise ValueError("it has no format_version")
    check_format(content.pop("format_version"), path)
    return content


def write_json(path: str, content: Mapping[str, Any]) -> None:
    write_text(path, json.dumps({"format_version": FORMAT_VERSION, **content}, indent=1) + "\n")


def remove(path: str) -> None:
    with contextlib.suppress(tf.errors.OpError):
        gfile.remove(path)


@contextlib.contextmanager
def writing(path: str) -> Iterator[None]:
    try:
        yield
    except (tf.errors.OpError, OSError) as error:
        reason = str(getattr(error, "message", error)).splitlines()[0]
        raise TrainingError(
            f"Cannot write {path}; is the disk full or read-only? ({reason}) Earlier checkpoints "
            "are intact: free some space, then run the same command."
        ) from None
