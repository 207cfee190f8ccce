"""Writing results where the user asked for them."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import IO

from towers.data import storage
from towers.errors import UserError


@contextlib.contextmanager
def created(path: str) -> Iterator[IO[bytes]]:
    """A file to write, with the folders above it."""
    try:
        storage.make_folder(os.path.dirname(path) or ".")
        with storage.open_file(path, "wb") as file:
            yield file
    except OSError as error:
        raise UserError(
            f"Cannot write {path}: {error.strerror}. Free some space, or name another place."
        ) from None
