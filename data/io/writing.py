"""Writing results where the user asked for them."""

from __future__ import annotations

import contextlib
import csv
import io
import os
import re
import uuid
from collections.abc import Iterator, Sequence
from typing import IO, Any

from towers.data.io import storage
from towers.errors import UserError

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r\n]")


@contextlib.contextmanager
def writing(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Cannot write {path}: {error.strerror}. Free some space, or name another place."
        ) from None


@contextlib.contextmanager
def created(path: str, shown: str | None = None) -> Iterator[IO[bytes]]:
    """A file to write, with the folders above it."""
    with writing(shown or path):
        storage.make_folder(os.path.dirname(path) or ".")
        with storage.open_file(path, "wb") as file:
            yield file


def write_whole(path: str, content: bytes) -> None:
    """If this fails, whatever was at `path` is still there, and nothing else is."""
    if storage.is_url(path):  # A store of objects shows one only once it is whole.
        with created(path) as file:
            file.write(content)
        return
    target = os.path.realpath(path)
    draft = f"{target}.{uuid.uuid4().hex[:8]}.partial"
    try:
        with created(draft, shown=path) as file:
            file.write(content)
        os.replace(draft, target)
    finally:
        with contextlib.suppress(OSError):
            os.remove(draft)


def csv_heading(columns: Sequence[str]) -> bytes:
    """Without the byte order mark, Excel garbles names that are not ASCII."""
    return "\N{BYTE ORDER MARK}".encode() + csv_line(columns)


def csv_line(cells: Sequence[Any]) -> bytes:
    """Text that a spreadsheet would take for a formula gets an apostrophe before it."""
    text = io.StringIO()
    safe = [f"'{c}" if isinstance(c, str) and _FORMULA.match(c) else c for c in cells]
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerow(safe)
    return text.getvalue().encode(errors="backslashreplace")
