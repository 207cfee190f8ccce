"""File names as every system writes them, brought to one form."""

from __future__ import annotations

import posixpath
import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress

ABSOLUTE = re.compile(r"/|[A-Za-z]:/|\w+://")


def tidy(name: str) -> str:
    """With forward slashes and composed accents."""
    if name.isascii():
        return name.replace("\\", "/")
    # In an ASCII locale, as in many containers, the system hands over UTF-8 names undecoded.
    raw = name.replace("\\", "/").encode(errors="surrogateescape")
    with suppress(UnicodeError):
        return unicodedata.normalize("NFC", raw.decode())
    return raw.decode("latin-1")


def points_outside(name: str) -> bool:
    return bool(ABSOLUTE.match(name)) or ".." in name.split("/")


def shared_folder(names: Sequence[str]) -> str:
    """The folders that all names begin with: empty, or ending in a slash."""
    shared = posixpath.commonpath(list({name.rpartition("/")[0] for name in names}) or [""])
    return shared and f"{shared}/"
