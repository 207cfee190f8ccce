"""Files on any file system, through fsspec. Every path of a run or of its data comes here.

A bucket has no append, no lock and no rename in one step, but a file appears in it whole or not at
all. A missing file raises FileNotFoundError everywhere; any other fault of a URL, `Unreachable`.
"""

from __future__ import annotations

import contextlib
import os
import random
import re
import tempfile
import time
import uuid
from collections.abc import Iterator, Sequence
from typing import IO, Any

import fsspec

from towers.errors import UserError
from towers.internals.other_names import as_listed

PARTIAL = ".partial"
_BLOCK_BYTES = 1 << 20  # What a read of an open file fetches ahead.
_NO_FILE = re.compile(r"(^|/)\.[^/]*/|/$")  # In a hidden folder, or a folder's marker.
_BIDS = 10  # For a new file in a bucket, before a rival's bid is taken for a dead process's.


class Unreachable(UserError):
    """Says nothing of the file itself, which may well be there and sound."""


def is_url(path: str) -> bool:
    if re.match(r"(s3|gs):/[^/]", path):  # As pathlib writes it. It would become a local folder.
        raise UserError(f"{path} lacks a slash. Write {path.replace(':/', '://', 1)}, as text.")
    return "://" in path


def absolute(path: str) -> str:
    return path if is_url(path) else os.path.abspath(os.path.expanduser(path))


def exists(path: str) -> bool:
    return _kind(path) is not None


def is_folder(path: str) -> bool:
    return _kind(path) == "directory"


def size(path: str) -> int:
    if not is_url(path):
        return os.path.getsize(path)
    with _reaching(path) as (system, own):
        return int(system.size(own))


def children(folder: str) -> list[str]:
    with _listing(folder), _reaching(folder) as (system, own):
        paths = system.ls(own, detail=False)
    # Some tools mark a bucket's folder with an empty file of its name.
    names = (path.rstrip("/").rpartition("/")[2] for path in paths if path.rstrip("/") != own)
    return list(dict.fromkeys(names))


def walk(folder: str) -> dict[str, int | None]:
    """The relative paths of the files below a folder, through links but not hidden folders.

    Each has its size, where the listing tells it.
    """
    if not is_url(folder):
        return dict.fromkeys(_walk_links(folder, ()))
    with _reaching(folder) as (system, own):
        found = system.find(own, detail=True)
    sizes = {path[len(own.rstrip("/")) + 1 :]: info.get("size") for path, info in found.items()}
    return {name: sizes[name] for name in sizes if name and not _NO_FILE.search(name)}


def open_file(path: str, mode: str = "rb") -> IO[bytes]:
    """A file that is written in a bucket appears when it is closed."""
    if not is_url(path):
        return open(path, mode)
    with _reaching(path) as (system, own):
        options = {"block_size": _BLOCK_BYTES} if mode == "rb" else {}
        return _RemoteFile(path, system.open(own, mode, **options))  # type: ignore[return-value]


def read_bytes(path: str, start: int | None = None, end: int | None = None) -> bytes:
    """In a bucket, a range takes one request, and nothing beyond it is fetched."""
    if not is_url(path):
        with open(path, "rb") as file:
            file.seek(start or 0)
            return file.read(-1 if end is None else end - (start or 0))
    with _reaching(path) as (system, own):
        return bytes(system.cat_file(own, start=start, end=end))


def write_bytes(path: str, content: bytes) -> None:
    """A reader sees the old file or the new one, never a part."""
    if is_url(path):
        try:
            with _reaching(path) as (system, own):
                system.pipe_file(own, content)
        except FileNotFoundError:
            bucket = "/".join(path.split("/")[:3])
            raise UserError(f"{bucket} does not exist. Check its name, or make it first.") from None
        return
    partial = f"{path}.{uuid.uuid4().hex[:8]}{PARTIAL}"  # Hosts may write the same file at once.
    try:
        with open(partial, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())  # Or a power cut could leave the new name with no content.
        os.replace(partial, path)
    finally:
        with contextlib.suppress(OSError):
            os.remove(partial)


def claim(path: str) -> bool:
    """Makes an empty file, unless it exists. Of processes that try at once, one gets True."""
    if not is_url(path):
        with contextlib.suppress(FileExistsError), open(path, "xb"):
            return True
        return False
    # Not every bucket can do that in one step. Each process bids, and wins if it sees no rival.
    folder, name = os.path.split(path)
    bid = f"{path}.{uuid.uuid4().hex}"
    for _ in range(_BIDS):
        write_bytes(bid, b"")
        try:
            bids = sum(child.startswith(f"{name}.") for child in children(folder))
            if exists(path):
                return False
            if bids == 1:
                write_bytes(path, b"")
                return True
        finally:
            remove(bid)
        time.sleep(random.SystemRandom().random())  # Both processes may have been seeded alike.
    return False


def append(path: str, content: bytes) -> None:
    """In a bucket this writes the whole file again, so do it seldom."""
    if is_url(path):
        write_bytes(path, (read_bytes(path) if exists(path) else b"") + content)
    else:
        with open(path, "ab") as file:
            file.write(content)


def make_folder(path: str) -> None:
    """A bucket's folders exist through their files, and no bucket is ever made."""
    with _reaching(path) as (system, own):
        if not system.async_impl:
            system.makedirs(own, exist_ok=True)


def remove(path: str) -> None:
    with _reaching(path) as (system, own):
        system.rm_file(own)


def rename(path: str, target: str) -> None:
    """In a bucket the target appears whole, and the old name goes a moment later."""
    if not is_url(path):
        os.rename(path, target)
        return
    with _reaching(path) as (system, own):
        system.cp_file(own, as_listed(system, target))
        system.rm_file(own)


def upload(local: str, path: str) -> None:
    make_folder(os.path.dirname(path))
    with _reaching(path) as (system, own):
        system.put_file(local, own)


@contextlib.contextmanager
def fetched(paths: Sequence[str]) -> Iterator[str]:
    """A local folder that has these files under their own names, for code that needs one."""
    with tempfile.TemporaryDirectory(prefix="towers-") as folder:
        for path in paths:
            local = os.path.join(folder, os.path.basename(path))
            if is_url(path):
                with _reaching(path) as (system, own):
                    system.get_file(own, local)
            else:
                os.symlink(os.path.abspath(path), local)
        yield folder


@contextlib.contextmanager
def writing_into(folder: str) -> Iterator[str]:
    """A local folder, for code that needs one. The files written into it end up in `folder`."""
    make_folder(folder)
    if not is_url(folder):
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="towers-") as local:
        yield local
        for name in sorted(walk(local)):
            upload(os.path.join(local, name), os.path.join(folder, name))


class _RemoteFile:
    """Raises our errors, and is dropped and not published if its `with` block fails."""

    def __init__(self, path: str, file: Any) -> None:
        self._path, self._file = path, file

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._file, name)
        return _reaching(self._path)(found) if callable(found) else found

    def __enter__(self) -> _RemoteFile:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if failure and hasattr(self._file, "discard") and self._file.writable():
            with contextlib.suppress(Exception):
                self._file.discard()
            self._file.closed = True
        else:
            self.close()


def _kind(path: str) -> str | None:
    """Not fsspec's `exists`, which takes a lost connection for a missing file."""
    if not is_url(path):
        return "directory" if os.path.isdir(path) else "file" if os.path.exists(path) else None
    try:
        with _reaching(path) as (system, own):
            return str(system.info(own)["type"])
    except FileNotFoundError:
        return None


@contextlib.contextmanager
def _listing(folder: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"{folder} cannot be listed: {error.strerror or 'it is gone'}.") from error


def _walk_links(folder: str, above: tuple[str, ...]) -> Iterator[str]:
    if (real := os.path.realpath(folder)) in above:  # A link back to a folder above it.
        return
    with _listing(folder), os.scandir(folder) as entries:
        found = [(entry.name, entry.is_dir()) for entry in entries]
    for child, holds_more in found:
        if not holds_more:
            yield child
        elif not child.startswith("."):
            below = _walk_links(os.path.join(folder, child), (*above, real))
            yield from (f"{child}/{name}" for name in below)


@contextlib.contextmanager
def _reaching(path: str) -> Iterator[tuple[Any, str]]:
    """Yields the file system, and what it calls the path."""
    try:
        system = file_system(path)
        yield system, as_listed(system, path) or "/"
    except (UserError, FileNotFoundError):
        raise
    except Exception as error:  # Each store's client has errors of its own.
        if not is_url(path):
            raise
        reason = str(error).partition("\n")[0].rstrip(".") or type(error).__name__
        raise Unreachable(
            f"{path} cannot be reached: {reason}. Check the address, the connection and the "
            "credentials."
        ) from error


def file_system(path: str) -> Any:
    """fsspec keeps one for each host, and for each thread where threads cannot share it."""
    if not is_url(path):
        return fsspec.filesystem("file")
    scheme, host = path.partition("://")[0], "/".join(path.split("/")[:3])
    with contextlib.suppress(ImportError, ValueError):
        # A remembered listing would hide what another host has written since.
        return fsspec.url_to_fs(host, use_listings_cache=False)[0]
    from towers.data.io.tensorflow_files import TensorFlowFiles

    if TensorFlowFiles.serves(scheme):
        return TensorFlowFiles()
    remedy = 'pip install ".[s3]"' if scheme == "s3" else "install fsspec's package for it"
    raise UserError(f"Nothing here can open {scheme}:// addresses. Check the path, or {remedy}.")
