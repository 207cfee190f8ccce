"""What `predict` writes: its tables, masks/ and overlays/. It replaces no file."""

from __future__ import annotations

import contextlib
import itertools
import os
import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from towers.data.reading import storage
from towers.data.reading.images import encode_png
from towers.data.unlabelled import ImageFile
from towers.errors import UserError
from towers.evaluation.writing import created, csv_heading, csv_line

Row = dict[str, Any]

PREDICTIONS, DEFECTS = "predictions.csv", "defects.csv"
_UNFINISHED = ".partial"


class PredictionFolder:
    def __init__(self, path: str | None, files: Sequence[ImageFile]) -> None:
        numbered = (f"predictions{suffix}" for suffix in _suffixes("-{}"))
        self.path = os.path.expanduser(path or next(p for p in numbered if not storage.exists(p)))
        if storage.exists(self.path) and not storage.is_folder(self.path):
            raise UserError(f"--output_dir {self.path} is a file. Name a folder.")
        tables = (name + end for name in (PREDICTIONS, DEFECTS) for end in ("", _UNFINISHED))
        for name in (*tables, "masks", "overlays"):
            if storage.exists(self._file(name)):
                raise UserError(
                    f"{self._file(name)} exists already. Use another --output_dir, so that "
                    "nothing is overwritten."
                )
        self._picture_names = _picture_names(files)

    def add_pictures(self, file: ImageFile, mask: np.ndarray, overlay: np.ndarray) -> Row:
        """Returns where they are, from this folder. Safe on many threads."""
        cells = {}
        for kind, pixels in (("mask", mask), ("overlay", overlay)):
            cells[kind] = f"{kind}s/{self._picture_names[file.name]}"
            with created(self._file(cells[kind])) as picture:
                picture.write(encode_png(pixels))
        return cells

    @contextlib.contextmanager
    def table(self, name: str, columns: Sequence[str] = ()) -> Iterator[Callable[[Row], None]]:
        """Gives a function that adds a row. The table gets its name only once it is whole.

        Without `columns`, it has those of its first row.
        """
        with created(self._file(name + _UNFINISHED)) as file:
            heading = list(columns)
            file.write(csv_heading(heading) if heading else b"")

            def add_row(row: Row) -> None:
                if not heading:
                    heading.extend(row)
                    file.write(csv_heading(heading))
                file.write(csv_line([row.get(column) for column in heading]))

            yield add_row
        storage.rename(self._file(name + _UNFINISHED), self._file(name))

    def _file(self, name: str) -> str:
        return os.path.join(self.path, name)


def is_earlier_output(file: ImageFile) -> bool:
    """Whether it is a picture that `predict` wrote somewhere below a folder that it now reads."""
    tails = (file.name[m.start(1) :] for m in re.finditer(r"(?:^|/)(masks|overlays)/", file.name))
    return any(storage.exists(file.path.removesuffix(tail) + PREDICTIONS) for tail in tails)


def _picture_names(files: Sequence[ImageFile]) -> dict[str, str]:
    """a.jpg and a.bmp cannot both become a.png, even where the file system ignores case."""
    names, taken = {}, set()
    for file in files:
        stem = posixpath.splitext(file.name)[0]
        candidates = (f"{stem}{suffix}.png" for suffix in _suffixes(" ({})"))
        names[file.name] = next(name for name in candidates if name.casefold() not in taken)
        taken.add(names[file.name].casefold())
    return names


def _suffixes(form: str) -> Iterator[str]:
    return itertools.chain([""], map(form.format, itertools.count(2)))
