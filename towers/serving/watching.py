"""Keeps the newest version that works loaded, and replaces it only by one that is warm."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import sys
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tensorflow as tf

from towers.data.io.images import encode_png
from towers.errors import UserError
from towers.exporting.opening import Opened, is_version, opened
from towers.exporting.saved_model import IMAGE_BYTES, reason_of
from towers.exporting.versions import Manifest, versions_in
from towers.internals.console import log

Stamp = frozenset[tuple[Path, int, int]]  # Each file's path, size and time of change.


@dataclass(frozen=True)
class Version:
    """A request holds on to the one that it began with, which keeps that one loaded."""

    number: int
    manifest: Manifest
    model: Opened
    stamp: Stamp


class Watcher:
    def __init__(self, folder: Path, runtime: str | None = None) -> None:
        self._folder, self._runtime = folder, runtime
        self._failures: dict[int, tuple[Stamp, str]] = {}
        self._replaced: weakref.ref[Opened] | None = None
        if is_version(folder):
            raise UserError(f"{folder} is one version. Give --export_dir {folder.parent}")
        version = self._newest(None)
        if version is None:
            target = "NEW_FOLDER" if self._failures else folder
            raise UserError(
                f"{folder} holds no version that can be served. Write one with: towers export "
                f"--export_dir {target}"
            )
        self.current = version

    @property
    def errors(self) -> dict[int, str]:
        """Why each version that is newer than the current one is not served."""
        return {number: error for number, (_, error) in self._failures.items()}

    def refresh(self) -> None:
        version = self._newest(self.current)
        if version and version is not self.current:
            self._replaced, self.current = weakref.ref(self.current.model), version
            log.info(f"Now serving version {self.current.number}.")
        if self._replaced:
            is_unloaded = self._replaced() is None  # Only once its last request is answered.
            _give_back_memory()
            self._replaced = None if is_unloaded else self._replaced

    @contextlib.contextmanager
    def polling(self, seconds: float) -> Iterator[None]:
        stop = threading.Event()

        def poll() -> None:
            while not stop.wait(seconds):
                with contextlib.suppress(OSError):  # A file vanished mid-look; look again.
                    self.refresh()

        thread = threading.Thread(target=poll, name="watcher", daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()

    def _newest(self, loaded: Version | None) -> Version | None:
        """One that failed is tried again once its files change, as while it is being copied."""
        failures, found = {}, None
        for number, path in reversed(versions_in(self._folder).items()):
            stamp = _stamp(path)
            if loaded and (number, stamp) == (loaded.number, loaded.stamp):
                found = loaded
            elif number in self._failures and self._failures[number][0] == stamp:
                failures[number] = self._failures[number]
            else:
                try:
                    found = Version(number, *_load(path, self._runtime), stamp)
                except Exception as error:  # Whatever is wrong with it, the server goes on.
                    failures[number] = stamp, str(error).strip().partition("\n")[0]
                    log.warning(f"Version {number} cannot be served: {failures[number][1]}")
            if found:
                break
        self._failures = failures
        return found


def _give_back_memory() -> None:
    """Graphs are full of cycles, and glibc keeps what was freed until it is asked."""
    gc.collect()
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)


def _stamp(version: Path) -> Stamp:
    files = {path: path.stat() for path in version.rglob("*") if path.is_file()}
    return frozenset((path, stat.st_size, stat.st_mtime_ns) for path, stat in files.items())


def _load(path: Path, runtime: str | None) -> tuple[Manifest, Opened]:
    manifest = Manifest.read(path)
    try:
        model = opened(path, manifest, runtime)
    except (tf.errors.OpError, OSError, ValueError, RuntimeError) as error:
        reason = reason_of(error) if isinstance(error, tf.errors.OpError) else str(error)
        raise UserError(
            "Its files are incomplete or damaged, as while it is still being copied. It is tried "
            f"again when they change. The runtime says: {reason}"
        ) from None
    for name in model.signatures:  # A first call optimises the graph.
        model.run(name, {key: _blank(key, spec) for key, spec in model.inputs(name).items()})
    return manifest, model


def _blank(name: str, spec: tf.TensorSpec) -> np.ndarray:
    if name == IMAGE_BYTES:
        return np.array([encode_png(np.zeros((8, 8), np.uint16))], object)  # Fits any depth.
    return np.zeros([1, *(side or 1 for side in spec.shape)], spec.dtype.as_numpy_dtype)
