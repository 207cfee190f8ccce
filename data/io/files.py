"""One view of a folder or a zip: sorted relative names, and reads from any thread."""

from __future__ import annotations

import os
import posixpath
import re
import stat
import unicodedata
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import IO, Any, TypeVar

from towers.data.io import storage
from towers.data.io.images import is_image
from towers.data.io.options import Reading
from towers.data.io.problems import BadFile
from towers.data.io.text import decode_text
from towers.errors import UserError

Found = TypeVar("Found")

MAX_FILE_BYTES = 4 * 2**30  # Of a file that is read whole.
MAX_TEXT_BYTES = 2**30  # Of a list or an annotation file.
MAX_ARCHIVE_BYTES = 2**40  # Unpacked.
MAX_ARCHIVE_ENTRIES = 10_000_000

_JUNK = re.compile(
    r"(^|/)(\.|~\$|(__MACOSX|@eaDir)/"
    r"|(thumbs\.db|desktop\.ini|(licen[cs]e|readme|copying)(\.(txt|md|rst|pdf|html))?)$)",
    re.IGNORECASE,
)
_OTHER_ARCHIVE = re.compile(r"\.(tar(\.\w+)?|tgz|tbz2?|txz|7z|rar)$", re.IGNORECASE)
_REFERRING = (".csv", ".tsv", ".txt", ".json", ".yaml", ".yml")
_ABSOLUTE = re.compile(r"/|[A-Za-z]:/|\w+://")


class Files:
    """The files below a root, without system litter and without folders that only wrap the rest.

    Names use forward slashes and composed accents, so a zip and its unpacked copy look the same.
    `chosen` is the file that the user named, when the path was neither a folder nor a zip.
    `opened` gathers the names that were read, which tells what a reader has left unused.
    """

    def __init__(self, path: str, reading: Reading | None = None) -> None:
        self.path, self.reading = path, reading or Reading()
        self.remarks: dict[str, str] = {}  # On the encodings of text files, by name.
        self._found: dict[Any, Any] = {}
        self.chosen: str | None = None
        self.opened: set[str] = set()
        self.checksums: dict[str, int] = {}  # Of the files that were read whole.
        self._root = path
        self._archive: zipfile.ZipFile | None = None
        if not storage.exists(path):
            raise UserError(f"{path} does not exist.")
        if storage.is_folder(path):
            return
        if _OTHER_ARCHIVE.search(path):
            raise UserError(f"{path} is an archive, but no zip. Unpack it and give the folder.")
        if path.lower().endswith(".zip"):
            self._archive = _open_archive(path)
        else:
            self._root, name = os.path.split(path)
            self.chosen = _tidy(name)
            if self._lies_apart():
                self._root, folder = os.path.split(storage.absolute(self._root))
                self.chosen = _tidy(f"{folder}/{name}")

    def _lies_apart(self) -> bool:
        """Whether the chosen file is a list in a folder of its own, beside those of the images."""
        is_at_the_top = storage.is_url(self.path) and self.path.count("/") < 4  # Of its bucket.
        if is_at_the_top or not self.path.lower().endswith(_REFERRING):
            return False
        return not any(map(is_image, storage.walk(self._root or ".")))

    def __reduce__(self) -> tuple[type[Files], tuple[str, Reading]]:
        return type(self), (self.path, self.reading)  # Another process opens its own handle.

    def once(self, find: Callable[[Files], Found]) -> Found:
        """`find(self)`, remembered, since several layouts ask the same questions."""
        if find not in self._found:
            self._found[find] = find(self)
        return self._found[find]

    @cached_property
    def _index(self) -> tuple[str, dict[str, Any]]:
        """The wrapping folders, and for each name what the storage calls that file."""
        stored: dict[str, Any]
        if self._archive:
            stored = _archive_entries(self._archive, self.path)
        elif self.chosen and not self.chosen.lower().endswith(_REFERRING):
            return "", {self.chosen: self.path}  # Only a list refers to the files around it.
        else:
            found = storage.walk(self._root or ".")
            stored = {_tidy(name): os.path.join(self._root, name) for name in found}
        names = sorted(name for name in stored if name == self.chosen or not _JUNK.search(name))
        wrapper = "" if self.chosen else shared_folder(names)
        return wrapper, {name[len(wrapper) :]: stored[name] for name in names}

    @cached_property
    def names(self) -> list[str]:
        return list(self._index[1])

    @property
    def root_name(self) -> str:
        """The name of the folder that the names start from."""
        return posixpath.basename(self._index[0].rstrip("/") or os.path.abspath(self._root))

    def locate(self, name: str) -> str:
        """The file's whole path. In a zip, that is only good for messages."""
        wrapper, stored = self._index
        return f"{self.path}/{wrapper}{name}" if self._archive else str(stored[name])

    def size(self, name: str) -> int:
        stored = self._index[1][name]
        return stored.file_size if self._archive else storage.size(stored)

    @property
    def zipped(self) -> bool:
        return self._archive is not None

    @contextmanager
    def open(self, name: str) -> Iterator[IO[bytes]]:
        if (stored := self._index[1].get(name)) is None:
            raise BadFile(f"{name} does not exist.")
        self.opened.add(name)
        try:
            with self._archive.open(stored) if self._archive else storage.open_file(stored) as file:
                yield file
        except (OSError, EOFError, zipfile.BadZipFile, zlib.error, NotImplementedError) as error:
            raise BadFile(f"{name} cannot be read ({error}). Copy it again.") from error

    def read(self, name: str) -> bytes:
        with self.open(name) as file:
            size = self.size(name)
            if size > MAX_FILE_BYTES:
                raise UserError(f"{name} is past the limit of {MAX_FILE_BYTES >> 30} GiB a file.")
            content = file.read(size)
        self.checksums[name] = zlib.crc32(content)
        return content

    def text(self, name: str) -> str:
        if name in self._index[1] and self.size(name) > MAX_TEXT_BYTES:
            raise UserError(f"{name} is past the limit of {MAX_TEXT_BYTES >> 30} GiB of text.")
        text, remark = decode_text(self.read(name), name, self.reading.encoding)
        if remark:
            self.remarks[name] = remark
        return text

    def find(self, written: str, folders: Sequence[str] = ("",)) -> str:
        """The name of the file that a list means by a path, which starts from one of `folders`.

        Lists travel between machines: they hold backslashes, another case, or whole paths to
        where the data once was. Nothing outside the root is ever opened.
        """
        path = _tidy(written)
        parts = posixpath.normpath(path).split("/")
        guesses = [posixpath.join(folder, path) for folder in folders]
        if _ABSOLUTE.match(path):
            guesses = ["/".join(parts[start:]) for start in range(1, len(parts))]
        elif self.root_name in parts:
            guesses.append("/".join(parts[parts.index(self.root_name) + 1 :]))
        if len(parts) > 2 or parts[0] != "..":  # It may start one folder up, whatever its name.
            is_inside = parts[0].lower() in self._tops
            guesses += ["/".join(parts[1:])] * (len(parts) > 1 and not is_inside)
        guesses = [posixpath.normpath(guess) for guess in guesses]
        for guess in guesses:
            if guess in self._index[1]:
                return guess
        for guess in guesses:
            if len(alike := self._by_lower_case.get(guess.lower(), [])) == 1:
                return alike[0]
        if _points_outside(path):
            raise UserError(f"{written} is not inside the data's folder. Move or link it there.")
        raise BadFile(f"{written} does not exist. Correct the path or remove the line.")

    @cached_property
    def _tops(self) -> set[str]:
        return {name.partition("/")[0].lower() for name in self.names}

    @cached_property
    def _by_lower_case(self) -> dict[str, list[str]]:
        names: dict[str, list[str]] = {}
        for name in self.names:
            names.setdefault(name.lower(), []).append(name)
        return names


def shared_folder(names: list[str]) -> str:
    """The folders that all names begin with: empty, or ending in a slash."""
    shared = posixpath.commonpath([posixpath.dirname(name) for name in names] or [""])
    return shared and f"{shared}/"


def _tidy(name: str) -> str:
    # In an ASCII locale, as in many containers, the system hands over UTF-8 names undecoded.
    raw = name.replace("\\", "/").encode(errors="surrogateescape")
    with suppress(UnicodeError):
        return unicodedata.normalize("NFC", raw.decode())
    return raw.decode("latin-1")


def _points_outside(name: str) -> bool:
    return bool(_ABSOLUTE.match(name)) or ".." in name.split("/")


def _open_archive(path: str) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(storage.open_file(path) if storage.is_url(path) else path)
    except (OSError, zipfile.BadZipFile) as error:
        raise UserError(f"{path} is not a whole zip file ({error}). Copy it again.") from error


def _archive_entries(archive: zipfile.ZipFile, path: str) -> dict[str, zipfile.ZipInfo]:
    infos = archive.infolist()
    if len(infos) > MAX_ARCHIVE_ENTRIES or sum(i.file_size for i in infos) > MAX_ARCHIVE_BYTES:
        raise UserError(
            f"{path} is past the limits of {MAX_ARCHIVE_ENTRIES:,} entries and "
            f"{MAX_ARCHIVE_BYTES >> 30:,} GiB unpacked. If you trust it, unpack it first."
        )
    entries = {}
    for info in infos:
        name = _tidy(_entry_name(info))
        if _points_outside(name) or stat.S_ISLNK(info.external_attr >> 16):
            raise UserError(
                f"{path} has an entry that is a link or points outside it: {name}. "
                "Pack the files themselves, with relative paths."
            )
        if info.flag_bits & 0x1:
            raise UserError(f"{path} is protected by a password. Unpack it first.")
        if not name.endswith("/"):
            entries[posixpath.normpath(name)] = info
    return entries


def _entry_name(info: zipfile.ZipInfo) -> str:
    """macOS and Chinese Windows write names in their own encoding without marking it."""
    if not info.flag_bits & 0x800:
        for encoding in ("utf-8", "gb2312"):
            try:
                return info.filename.encode("cp437").decode(encoding)
            except UnicodeError:
                continue
    return info.filename
