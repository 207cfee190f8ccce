"""The file systems that TensorFlow brings along, such as gs://, in fsspec's terms."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import fsspec
import tensorflow as tf

from towers.internals.tensorflow_names import read_range

_gfile = tf.io.gfile
_PIECE = 32 << 20


@contextlib.contextmanager
def _missing_as_usual() -> Iterator[None]:
    try:
        yield
    except tf.errors.NotFoundError as error:
        raise FileNotFoundError(error.message) from None


class TensorFlowFiles(fsspec.AbstractFileSystem):
    """Paths keep their scheme."""

    @staticmethod
    def serves(scheme: str) -> bool:
        return scheme in _gfile.get_registered_schemes()

    @classmethod
    def _strip_protocol(cls, path: str) -> str:
        return path.rstrip("/")

    @_missing_as_usual()
    def info(self, path: str, **_: Any) -> dict[str, Any]:
        if _gfile.isdir(path):
            return {"name": path, "type": "directory", "size": 0}
        return {"name": path, "type": "file", "size": _gfile.stat(path).length}

    @_missing_as_usual()
    def ls(self, path: str, detail: bool = True, **_: Any) -> list[Any]:
        paths, found = [os.path.join(path, n.strip("/")) for n in _gfile.listdir(path)], []
        for each in paths if detail else ():
            # A file may go meanwhile, and ram://a lists ram://a.zip as its child .zip.
            with contextlib.suppress(FileNotFoundError):
                found.append(self.info(each))
        return found if detail else paths

    def _open(self, path: str, mode: str = "rb", **_: Any) -> Any:
        if "r" in mode:
            self.info(path)  # Or a missing file would raise only at the first read.
        return _gfile.GFile(path, mode)

    @_missing_as_usual()
    def cat_file(self, path: str, start: int | None = None, end: int | None = None) -> bytes:
        end = _gfile.stat(path).length if end is None else end
        return read_range(path, start or 0, end - (start or 0))

    def pipe_file(self, path: str, value: bytes, *_: Any, **__: Any) -> None:
        """By way of another name, since not all of these systems write a file in one step."""
        with _gfile.GFile(path + ".partial", "wb") as file:
            file.write(value)
        _gfile.rename(path + ".partial", path, overwrite=True)

    @_missing_as_usual()
    def cp_file(self, path: str, target: str, **_: Any) -> None:
        _gfile.copy(path, target, overwrite=True)

    put_file = cp_file

    def get_file(self, path: str, local: str, **_: Any) -> None:
        """Not by `copy`, which would make a request for every 128 KiB."""
        with open(local, "wb") as file:
            for start in range(0, self.size(path), _PIECE):
                file.write(self.cat_file(path, start, start + _PIECE))

    @_missing_as_usual()
    def rm_file(self, path: str) -> None:
        _gfile.remove(path)

    def makedirs(self, path: str, exist_ok: bool = True) -> None:
        _gfile.makedirs(path)
