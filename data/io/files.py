"""One view of a folder or a zip: sorted relative names, and reads from any thread."""

from __future__ import annotations

import lzma
import os
import posixpath
import re
import zipfile
import zlib
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import cached_property
from typing import IO, Any, TypeVar

from towers.data.io import storage
from towers.data.io.archives import Archive
from towers.data.io.images import is_image
from towers.data.io.names import ABSOLUTE, points_outside, shared_folder, tidy
from towers.data.io.options import Reading
from towers.data.io.problems import BadFile
from towers.data.io.text import decode_text
from towers.data.io.threads import Item, in_threads
from towers.errors import UserError

Found = TypeVar("Found")

MAX_FILE_BYTES = 4 * 2**30  # Of a file that is read whole.
MAX_TEXT_BYTES = 2**30  # Of a list or an annotation file.

_MOST_KEPT = 256 << 20  # Of a bucket's files, so that a second look costs no request.
_MOST_FETCHED = 1 << 20  # A larger file waits until a reader asks for it.
# What systems and projects leave about, and Ultralytics' results.
_JUNK = re.compile(
    r"(^|/)(\.|~\$|(__MACOSX|@eaDir|runs/(detect|segment|classify|obb|pose))/"
    r"|(thumbs\.db|desktop\.ini|(licen[cs]e|readme|copying)(\.(txt|md|rst|pdf|html))?)$)",
    re.IGNORECASE,
)
_UNREADABLE = (
    OSError,
    EOFError,
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
    NotImplementedError,
)
_OTHER_ARCHIVE = re.compile(r"\.(tar(\.\w+)?|tgz|tbz2?|txz|7z|rar)$", re.IGNORECASE)
_REFERRING = (".csv", ".tsv", ".txt", ".json", ".yaml", ".yml")


class Files:
    """The files below a root, without system litter and without folders that only wrap the rest.

    Names use forward slashes and composed accents, so a zip and its unpacked copy look the same.
    `chosen` is the file that the user named, when the path was neither a folder nor a zip.
    """

    def __init__(self, path: str, reading: Reading | None = None) -> None:
        self.path, self.reading = path, reading or Reading()
        self.remarks: dict[str, str] = {}  # On the encodings of text files, by name.
        self._found: dict[Any, Any] = {}
        self.chosen: str | None = None
        self.checksums: dict[str, int] = {}  # Of the files that were read whole.
        self._root = path
        self._archive: Archive | None = None
        self._is_remote, self._sizes = storage.is_url(path), dict[str, int | None]()
        self._kept, self._room = dict[str, bytes](), _MOST_KEPT * self._is_remote
        if not storage.exists(path):
            raise UserError(f"{path} does not exist.")
        if storage.is_folder(path):
            return
        if _OTHER_ARCHIVE.search(path):
            raise UserError(f"{path} is an archive, but no zip. Unpack it and give the folder.")
        if path.lower().endswith(".zip"):
            self._archive = Archive(path)
        else:
            self._root, name = os.path.split(path)
            self.chosen = tidy(name)
            if self._lies_apart():
                self._root, folder = os.path.split(storage.absolute(self._root))
                self.chosen = tidy(f"{folder}/{name}")

    def _lies_apart(self) -> bool:
        """Whether the chosen file is a list in a folder of its own, beside those of the images."""
        is_at_the_top = self._is_remote and self.path.count("/") < 4  # Of its bucket.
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
            stored = self._archive.entries()
        elif self.chosen and not self.chosen.lower().endswith(_REFERRING):
            return "", {self.chosen: self.path}  # Only a list refers to the files around it.
        else:
            found, root = storage.walk(self._root or "."), os.path.join(self._root, "")
            stored = {tidy(name): root + name for name in found}
            self._sizes = {root + name: size for name, size in found.items() if size is not None}
        names = sorted(name for name in stored if name == self.chosen or not _JUNK.search(name))
        wrapper = "" if self.chosen else shared_folder(names)
        return wrapper, {name[len(wrapper) :]: stored[name] for name in names}

    @cached_property
    def names(self) -> list[str]:
        return list(self._index[1])

    @cached_property
    def images(self) -> list[str]:
        return list(filter(is_image, self.names))

    @cached_property
    def others(self) -> list[str]:
        """The names of all files but the images."""
        return [name for name in self.names if not is_image(name)]

    def with_suffix(self, *suffixes: str) -> list[str]:
        return [name for name in self.others if name.lower().endswith(suffixes)]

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
        if self._archive:
            return int(stored.file_size)
        with self._reading(name):
            return storage.size(stored) if (size := self._sizes.get(stored)) is None else size

    @property
    def zipped(self) -> bool:
        return self._archive is not None

    def __contains__(self, name: str) -> bool:
        return name in self._index[1]

    @contextmanager
    def _reading(self, name: str) -> Iterator[Any]:
        if (stored := self._index[1].get(name)) is None:
            raise BadFile(f"{name} does not exist.")
        try:
            yield stored
        except _UNREADABLE as error:
            raise BadFile(f"{name} cannot be read ({error}). Copy it again.") from error

    @contextmanager
    def open(self, name: str) -> Iterator[IO[bytes]]:
        with (
            self._reading(name) as stored,
            self._archive.open(stored) if self._archive else storage.open_file(stored) as file,
        ):
            yield file

    def head(self, name: str, count: int) -> bytes:
        """Its first bytes."""
        if name in self._kept:
            return self._kept[name][:count]
        with self._reading(name) as stored:
            if self._archive:
                with self._archive.open(stored) as file:
                    return file.read(count)
            # A store refuses any range of an empty file.
            return b"" if self._sizes.get(stored) == 0 else storage.read_bytes(stored, 0, count)

    def read(self, name: str) -> bytes:
        size = self.size(name) if name in self else 0
        if size > MAX_FILE_BYTES:
            raise UserError(f"{name} is past the limit of {MAX_FILE_BYTES >> 30} GiB a file.")
        if len(content := self.head(name, size + 1)) > size:
            raise BadFile(f"{name} is still being written. Wait until it is whole.")
        self.checksums[name] = zlib.crc32(content)
        if size < self._room and name not in self._kept:
            self._kept[name], self._room = content, self._room - size
        return content

    def each(
        self, work: Callable[[Item], Found], items: Sequence[Item]
    ) -> Generator[Found | UserError, None, None]:
        """`in_threads`, for work that reads these files."""
        return in_threads(work, items, waits=self._is_remote)

    def fetch(self, names: Sequence[str]) -> None:
        """From a bucket, side by side, for readers that then take them one by one."""
        if self._is_remote:
            small = [name for name in names if self.size(name) < _MOST_FETCHED]
            with closing(self.each(self.read, small)) as results:
                for error in (one for one in results if isinstance(one, storage.Unreachable)):
                    raise error

    def text(self, name: str) -> str:
        if name in self and self.size(name) > MAX_TEXT_BYTES:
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
        path = tidy(written)
        parts = posixpath.normpath(path).split("/")
        guesses = [posixpath.join(folder, path) for folder in folders]
        if ABSOLUTE.match(path):
            guesses = ["/".join(parts[start:]) for start in range(1, len(parts))]
        elif self.root_name in parts:
            guesses.append("/".join(parts[parts.index(self.root_name) + 1 :]))
        if len(parts) > 2 or parts[0] != "..":  # It may start one folder up, whatever its name.
            is_inside = parts[0].lower() in self._tops
            guesses += ["/".join(parts[1:])] * (len(parts) > 1 and not is_inside)
        guesses = [posixpath.normpath(guess) for guess in guesses]
        for guess in guesses:
            if guess in self:
                return guess
        for guess in guesses:
            if len(alike := self._by_lower_case.get(guess.lower(), [])) == 1:
                return alike[0]
        if points_outside(path):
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
