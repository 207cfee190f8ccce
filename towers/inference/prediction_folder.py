"""What `predict` writes: its tables, masks/ and overlays/. It replaces no file."""

from __future__ import annotations

import contextlib
import itertools
import os
import posixpath
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from towers.data.adapters.unlabelled import ImageFile
from towers.data.io import storage
from towers.data.io.images import encode_png
from towers.data.io.writing import created, csv_heading, csv_line, writing
from towers.errors import UserError

Row = dict[str, Any]

PREDICTIONS, DEFECTS, TO_LABEL = "predictions.csv", "defects.csv", "to_label.csv"
ANNOTATIONS = "annotations"
_UNFINISHED = ".partial"
_MARK = PREDICTIONS + _UNFINISHED
_PICTURES = ("masks", "overlays")
_OUTPUTS = (PREDICTIONS, DEFECTS, DEFECTS + _UNFINISHED, TO_LABEL, *_PICTURES)


class PredictionFolder:
    """Nothing is made before the first table is opened, and only then is `path` certain.

    The unfinished predictions.csv is there from that moment, and marks the folder as taken.
    """

    def __init__(self, path: str | None, files: Sequence[ImageFile]) -> None:
        self._is_named = bool(path)
        self.path = os.path.expanduser(path) if path else _free_folder()
        if storage.exists(self.path) and not storage.is_folder(self.path):
            raise UserError(f"--output_dir {self.path} is a file. Name a folder.")
        if taken := self._in_the_way(_MARK, *_OUTPUTS):
            raise _exists_already(taken)
        names = [file.name for file in files]
        self._stems = dict(zip(names, distinct_stems(names), strict=True))
        self._is_claimed = self._has_results = False

    def add_pictures(self, file: ImageFile, mask: np.ndarray, overlay: np.ndarray) -> Row:
        """Returns where they are, from this folder. Safe on many threads."""
        cells, self._has_results = {}, True
        for kind, pixels in (("mask", mask), ("overlay", overlay)):
            cells[kind] = f"{kind}s/{self._stems[file.name]}.png"
            with created(self._file(cells[kind])) as picture:
                picture.write(encode_png(pixels))
        return cells

    @contextlib.contextmanager
    def table(self, name: str, columns: Sequence[str] = ()) -> Iterator[Callable[[Row], None]]:
        """Gives a function that adds a row. The table gets its name only once it is whole.

        Without `columns`, it has those of its first row.
        """
        with contextlib.nullcontext() if self._is_claimed else self._claimed():
            with created(self._file(name + _UNFINISHED)) as file:
                heading = list(columns)
                file.write(csv_heading(heading) if heading else b"")

                def add_row(row: Row) -> None:
                    if not heading:
                        heading.extend(row)
                        file.write(csv_heading(heading))
                    file.write(csv_line([row.get(column) for column in heading]))
                    self._has_results = True

                yield add_row
            storage.rename(self._file(name + _UNFINISHED), self._file(name))

    @contextlib.contextmanager
    def _claimed(self) -> Iterator[None]:
        """A command that fails before its first result takes away what it has made."""
        made = _missing_folders(self.path)
        try:
            while taken := self._claim():
                if self._is_named:
                    raise _exists_already(taken)
                self.path = _free_folder()
                made = _missing_folders(self.path)
            self._is_claimed = True
            yield
        except BaseException:
            if not self._has_results:
                for name in (DEFECTS + _UNFINISHED, _MARK) if self._is_claimed else ():
                    with contextlib.suppress(OSError, UserError):
                        storage.remove(self._file(name))
                for folder in made:
                    with contextlib.suppress(OSError):  # Another command may have filled it.
                        os.rmdir(folder)
            raise

    def _claim(self) -> str | None:
        """Takes the folder, or returns the file that another command has put there."""
        with writing(mark := self._file(_MARK)):
            storage.make_folder(self.path)
            if not storage.claim(mark):
                return mark
            if taken := self._in_the_way(*_OUTPUTS):  # One that has finished meanwhile.
                storage.remove(mark)
            return taken

    def _in_the_way(self, *names: str) -> str | None:
        return next(filter(storage.exists, map(self._file, names)), None)

    def _file(self, name: str) -> str:
        return os.path.join(self.path, name)


def is_earlier_output(file: ImageFile) -> bool:
    """Whether a `predict`, finished or not, wrote it below a folder that is now being read."""
    folders = (*_PICTURES, ANNOTATIONS)
    return any(file.lies_below(name, table) for name in folders for table in (PREDICTIONS, _MARK))


def _exists_already(path: str) -> UserError:
    return UserError(
        f"{path} exists already. Use another --output_dir, so that nothing is overwritten."
    )


def _free_folder() -> str:
    numbered = (f"predictions{suffix}" for suffix in _suffixes("-{}"))
    return next(path for path in numbered if not os.path.lexists(path))


def _missing_folders(path: str) -> list[Path]:
    """Those that writing into `path` will make, the innermost first. A bucket has none."""
    folders = () if storage.is_url(path) else (Path(path), *Path(path).parents)
    return [folder for folder in folders if not os.path.lexists(folder)]


def distinct_stems(names: Iterable[str]) -> list[str]:
    """a.jpg and a.bmp cannot both become a.png, even where the file system ignores case."""
    stems: dict[str, str] = {}
    for name in names:
        candidates = (posixpath.splitext(name)[0] + suffix for suffix in _suffixes(" ({})"))
        stem = next(each for each in candidates if each.casefold() not in stems)
        stems[stem.casefold()] = stem
    return list(stems.values())


def _suffixes(form: str) -> Iterator[str]:
    return itertools.chain([""], map(form.format, itertools.count(2)))
