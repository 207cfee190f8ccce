"""Finds the lists that label a data set, and reads each into rows of named cells."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress

from towers.data.io.files import Files
from towers.data.io.images import is_image
from towers.data.io.lists import Row, Table, read_rows, read_table, table_of, whole_number
from towers.data.io.storage import Unreachable
from towers.data.layouts import class_folders, columns
from towers.data.layouts.annotations import hugging_face
from towers.data.layouts.annotations.finding import namesakes
from towers.data.layouts.columns import Cells
from towers.data.layouts.folders import (
    split_named,
    split_within,
    stem_of,
    verdict_in,
    verdict_named,
)
from towers.data.layouts.formats import format_of
from towers.data.layouts.locating import with_suffix
from towers.data.layouts.pairing import pair_masks
from towers.data.layouts.places import place_in
from towers.data.scan.classes import is_background
from towers.errors import UserError


@dataclass(frozen=True)
class ImageList:
    name: str
    split: str | None
    table: Table
    rows: list[tuple[Row, Cells]]
    guessed: bool  # It has a header, which does not say that it holds labels or masks.

    def column(self, name: str) -> list[str]:
        return [cells[name] for _, cells in self.rows if name in cells]

    def suits(self, kind: str) -> bool:
        labels, masks, classes = self.column("label"), self.column("mask"), self.column("class")
        if self.split and self.column("unclear") and not labels and not masks:
            return True  # Reading it names the cause; passing it over would lose the split.
        if kind != "defect":
            return bool(labels or (classes and not masks) if kind == "classification" else masks)
        verdicts = [verdict_in(label) for label in self.column("good") or labels]
        return bool(masks) or 2 * verdicts.count(None) < len(verdicts) or any(map(is_good, classes))


def is_good(kind: str) -> bool:
    return verdict_named(kind) == 0 or (is_background(kind) and not is_unlabelled(kind))


def is_unlabelled(kind: str) -> bool:
    return kind.lower() in ("unlabeled", "unlabelled")


def lists_of_splits(files: Files) -> list[ImageList]:
    """Those named after a split, or else those that lie in the splits' folders."""
    names = _candidates(files)
    if lists := _labelling(files, [name for name in names if split_named(stem_of(name))]):
        return lists
    inside = [name for name in names if "/" in name and place_in(files, name).split]
    return [] if files.chosen else _sure_below(files, inside)


def lists_of_all(files: Files) -> list[ImageList]:
    """A table of scores or credits gives way to whatever else labels the images."""
    names = [name for name in _candidates(files) if not split_named(stem_of(name))]
    if files.chosen:
        return _labelling(files, names)
    if has_splits := bool(files.once(lists_of_splits)):
        # Then val_old.csv is another of those, and no list of all.
        names = [name for name in names if not split_within(name)]
    lists = _labelling(files, [name for name in names if "/" not in name and _may_label(name)])
    half = len(pair_masks(files).masks_of) / 2
    sure = [
        one
        for one in lists
        if not one.guessed or ("label" in one.name.lower() and len(one.rows) > half)
    ]
    if sure or has_splits:
        return sure
    if below := [one for one in _sure_below(files, names) if len(one.rows) > half]:
        return below
    has_labels = lists and (
        pair_masks(files).masks or class_folders.LAYOUT.fits(files, "classification")
    )
    return [] if has_labels else lists


def _may_label(name: str) -> bool:
    is_table = name.lower() == "labels.txt" or not name.lower().endswith(".txt")
    return is_table and not columns.RESULTS.search(name)


def _sure_below(files: Files, names: list[str]) -> list[ImageList]:
    """In a subfolder, only a header makes a table the list of labels."""
    lists = []
    for name in (name for name in names if "/" in name and _may_label(name)):
        try:
            lists += [] if namesakes(files, name) else _labelling(files, [name])
        except Unreachable:
            raise
        except UserError:  # If it may speak of the images, the review names it.
            continue
    return [one for one in lists if one.table.columns.keys() & {"label", "good", "mask", "kind"}]


def _candidates(files: Files) -> list[str]:
    names = files.with_suffix(".csv", ".tsv", ".txt", ".jsonl")
    return [name for name in names if files.chosen in (None, name)]


def _labelling(files: Files, names: list[str]) -> list[ImageList]:
    """A table of boxes has labels too, but they are not those of whole images."""
    is_asked = bool(files.reading.layout)
    formats = {name: format_of(files, name) for name in names}
    plain = [n for n, one in formats.items() if not one or (is_asked and not one.layout)]
    lists = [_read_list(files, name) for name in plain]
    return [one for one in lists if any(map(one.suits, ("classification", "defect")))]


def rows_in(files: Files, name: str) -> list[Row]:
    read = hugging_face.rows_of if name.lower().endswith(".jsonl") else read_rows
    return read(files.text(name), name)


def _read_list(files: Files, name: str) -> ImageList:
    split = split_named(stem_of(name)) or (None if files.chosen else place_in(files, name).split)
    if name.lower().endswith(".jsonl"):
        table = table_of(rows_in(files, name), columns.HEADINGS, _names_an_image)
    else:
        table = read_table(files.text(name), name, columns.HEADINGS, _names_an_image)
    table = _from_one_hot(table, name)
    headed = table.columns.keys()
    if not any(_names_an_image(row.cells) for row in table.rows):
        table = _with_suffixes(files, _table_of_ids(rows_in(files, name)), split)
    rows = [(row, columns.cells_of(table, row)) for row in table.rows]
    if not any(is_image(cells.get("image", "")) for _, cells in rows):
        rows = []
    sure = "image" in headed and any("mask" in cells for _, cells in rows)
    sure |= bool(headed & {"label", "good", "also"}) and (not table.columns.keys() - headed)
    return ImageList(name, split, table, rows, guessed=bool(table.columns) and not sure)


def _names_an_image(cells: Sequence[str]) -> bool:
    return any(map(is_image, cells))


def _from_one_hot(table: Table, name: str) -> Table:
    """A column of 0 and 1 for each class, as Roboflow writes, becomes the class and any others."""
    classes = table.header[1:]
    if table.columns.get("image") != 0 or len(classes) < 2 or not table.rows:
        return table
    flags = [[whole_number(cell) for cell in row.cells[1:]] for row in table.rows]
    if any(len(own) != len(classes) or set(own) - {0, 1} for own in flags):
        return table
    is_mostly_single = 2 * sum(sum(map(bool, own)) == 1 for own in flags) > len(flags)
    if not (name.endswith("_classes.csv") or (is_mostly_single and len(table.columns) == 1)):
        return table
    rows = []
    for row, own in zip(table.rows, flags, strict=True):
        first, *others = list(compress(classes, own)) or [""]
        rows.append(replace(row, cells=(row.cells[0], first, ", ".join(others))))
    return Table(rows, {"image": 0, "kind": 1, "also": 2}, ("image", "kind", "also"))


def _table_of_ids(rows: list[Row]) -> Table:
    """No row shows where the data begins, and one such as `7,good` must not pass for a header."""
    for known in (columns.HEADINGS, columns.PLAIN_HEADINGS):
        known = {**known, "image": (*known["image"], *columns.ID_HEADINGS)}
        if "image" in (table := table_of(rows, known, lambda _: False)).columns:
            break
    return table


def _with_suffixes(files: Files, table: Table, split: str | None) -> Table:
    """A table of ids as one of file names."""
    if (at := table.columns.get("image")) is None:
        return table
    rows = []
    for row in table.rows:
        own = split_named(table.named(row).get("split", "")) or split
        cells = [with_suffix(files, c, own) if i == at else c for i, c in enumerate(row.cells)]
        rows.append(replace(row, cells=tuple(cells)))
    return replace(table, rows=rows)
