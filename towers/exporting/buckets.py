"""Exports into a bucket, by way of a local folder that stands for it."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from towers.data.io import storage
from towers.errors import UserError
from towers.exporting.versions import LEDGER, MANIFEST, MODEL_FILES, check_folder, versions_in
from towers.runs.locks import locked


@contextlib.contextmanager
def export_folder(export_dir: str, format: str) -> Iterator[Path]:
    """A checked local folder. The version that is published in it ends up in `export_dir`."""
    if not storage.is_url(export_dir):
        yield check_folder(export_dir, format)
        return
    with (
        locked(export_dir, "export", "--export_dir") as confirm,
        tempfile.TemporaryDirectory() as local,
    ):
        _sketch(export_dir, Path(local))
        try:
            folder = check_folder(local, format)
            before = versions_in(folder)
            yield folder
        except UserError as error:
            raise UserError(str(error).replace(local, export_dir)) from None
        for number in versions_in(folder).keys() - before.keys():
            confirm()
            _upload(folder, str(number), export_dir)


def _sketch(export_dir: str, local: Path) -> None:
    """All that the checks look at: the ledger, and each whole version's manifest and format."""
    (local / LEDGER).mkdir()
    ledger = os.path.join(export_dir, LEDGER)
    for number in filter(str.isdecimal, storage.children(ledger) if storage.exists(ledger) else ()):
        (local / LEDGER / number).write_bytes(storage.read_bytes(os.path.join(ledger, number)))
    for number in filter(str.isdecimal, storage.children(export_dir)):
        version, entry = os.path.join(export_dir, number), local / LEDGER / number
        names = set(storage.walk(version))
        models = names & set(MODEL_FILES.values())
        if not models and entry.exists() and not entry.read_bytes():  # An export was killed.
            for name in names:
                storage.remove(os.path.join(version, name))
            continue
        (local / number / MANIFEST).parent.mkdir(parents=True)
        for name in models:
            (local / number / name).touch()
        if MANIFEST in names:
            content = storage.read_bytes(os.path.join(version, MANIFEST))
            (local / number / MANIFEST).write_bytes(content)


def _upload(folder: Path, number: str, export_dir: str) -> None:
    """The model's file goes last, since servers cannot load a version without it."""
    entry = os.path.join(export_dir, LEDGER, number)
    storage.make_folder(os.path.dirname(entry))
    storage.write_bytes(entry, b"")
    for name in sorted(
        storage.walk(str(folder / number)), key=lambda name: name in MODEL_FILES.values()
    ):
        storage.upload(str(folder / number / name), os.path.join(export_dir, number, name))
    storage.write_bytes(entry, (folder / LEDGER / number).read_bytes())
