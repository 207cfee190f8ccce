"""The files in a zip, on a disk or in a bucket."""

from __future__ import annotations

import io
import posixpath
import stat
import threading
import zipfile
from typing import IO

from towers.data.io import storage
from towers.data.io.names import points_outside, tidy
from towers.errors import UserError

MAX_ARCHIVE_BYTES = 2**40  # Unpacked.
MAX_ARCHIVE_ENTRIES = 10_000_000

_MOST_FETCHED = 8 << 20  # At once, of a large entry.
_HEADER_BYTES = 64  # Before an entry's data, beside its name and its extra fields.


class Archive:
    def __init__(self, path: str) -> None:
        self._path, self._ranges = path, _Ranges(path) if storage.is_url(path) else None
        try:
            self._zip = zipfile.ZipFile(self._ranges or path)
        except (OSError, zipfile.BadZipFile) as error:
            raise UserError(f"{path} is not a whole zip file ({error}). Copy it again.") from error

    def entries(self) -> dict[str, zipfile.ZipInfo]:
        infos, path = self._zip.infolist(), self._path
        if len(infos) > MAX_ARCHIVE_ENTRIES or sum(i.file_size for i in infos) > MAX_ARCHIVE_BYTES:
            raise UserError(
                f"{path} is past the limits of {MAX_ARCHIVE_ENTRIES:,} entries and "
                f"{MAX_ARCHIVE_BYTES >> 30:,} GiB unpacked. If you trust it, unpack it first."
            )
        entries = {}
        for info in infos:
            name = tidy(_entry_name(info))
            if points_outside(name) or stat.S_ISLNK(info.external_attr >> 16):
                raise UserError(
                    f"{path} has an entry that is a link or points outside it: {name}. "
                    "Pack the files themselves, with relative paths."
                )
            if info.flag_bits & 0x1:
                raise UserError(f"{path} is protected by a password. Unpack it first.")
            if not name.endswith("/"):
                entries[posixpath.normpath(name)] = info
        return entries

    def open(self, info: zipfile.ZipInfo) -> IO[bytes]:
        if self._ranges:
            header = _HEADER_BYTES + len(info.filename.encode()) + len(info.extra)
            self._ranges.expect(info.header_offset, header + info.compress_size)
        return self._zip.open(info)


class _Ranges(io.RawIOBase):
    """A file in a bucket. Each thread fetches its own entry, before zipfile takes its lock."""

    def __init__(self, path: str) -> None:
        self._path, self._size, self._position = path, storage.size(path), 0
        self._own = threading.local()

    def expect(self, start: int, length: int) -> None:
        self._own.end = start + length
        self._fetch(start, 0)

    def _fetch(self, start: int, least: int) -> None:
        ahead = min(getattr(self._own, "end", 0), start + _MOST_FETCHED)
        end = min(max(start + least, ahead), self._size)
        self._own.window = start, storage.read_bytes(self._path, start, end) if end > start else b""

    def read(self, size: int = -1) -> bytes:
        rest = self._size - self._position
        size = rest if size < 0 else min(size, rest)
        start, window = getattr(self._own, "window", (0, b""))
        skipped = self._position - start
        found: bytes = window[skipped : skipped + size] if skipped >= 0 else b""
        if len(found) < size:
            self._fetch(self._position + len(found), size - len(found))
            found += self._own.window[1][: size - len(found)]
        self._position += len(found)
        return found

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def seekable(self) -> bool:
        return True


def _entry_name(info: zipfile.ZipInfo) -> str:
    """macOS and Chinese Windows write names in their own encoding without marking it."""
    if not info.flag_bits & 0x800:
        for encoding in ("utf-8", "gb2312"):
            try:
                return info.filename.encode("cp437").decode(encoding)
            except UnicodeError:
                continue
    return info.filename
