"""Lists of images with labels or masks: one list a split, or one CSV of everything."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from towers.data.layouts import class_folders
from towers.data.layouts.folders import pair_masks, split_named, verdict_named
from towers.data.layouts.locating import locate, with_suffix
from towers.data.reading.classes import Classes
from towers.data.reading.files import Files
from towers.data.reading.images import is_image
from towers.data.reading.lists import Row, Table, keyword, read_table, whole_number
from towers.data.reading.problems import Problems, some
from towers.data.scan import Entry, scan
from towers.data.source import NO_LABEL, Dataset
from towers.errors import UserError

_HEADINGS = {
    "image": (
        *("image", "imagepath", "imagefile", "path", "filepath", "filename", "file", "img"),
        *("imgpath", "imagename", "imageid", "images"),
    ),
    "mask": ("mask", "maskpath", "maskfile", "masks", "annotation", "groundtruth", "gt"),
    "label": (
        *("label", "labels", "class", "classname", "category", "target", "classid"),
        *("defect", "defective", "isdefect", "isdefective"),
    ),
    "group": ("group", "groupid", "part", "partid"),
    "split": ("split", "subset", "set", "partition"),
}
_ID_HEADINGS = _HEADINGS | {"image": (*_HEADINGS["image"], "id", "idcode", "imgid", "name")}
_RESULTS = re.compile(r"prediction|submission", re.IGNORECASE)
_NOTHING = ("", "none", "null", "nan", "na")  # How scripts and spreadsheets write an empty cell.
_FLAGS = {"0": 0, "false": 0, "no": 0, "1": 1, "true": 1, "yes": 1}


@dataclass(frozen=True)
class _List:
    name: str
    split: str | None
    rows: list[tuple[Row, dict[str, str]]]
    guessed: bool  # It has a header, which does not say that it holds labels or masks.

    def column(self, name: str) -> list[str]:
        return [cells[name] for _, cells in self.rows if name in cells]

    def suits(self, kind: str) -> bool:
        labels, masks = self.column("label"), self.column("mask")
        if self.split and self.column("unclear") and not labels and not masks:
            return True  # Reading it names the cause; passing it over would lose the split.
        if kind != "defect":
            return bool(labels if kind == "classification" else masks)
        verdicts = [_verdict(label) for label in labels]
        return bool(masks) or 2 * verdicts.count(None) < len(verdicts)


def per_split(files: Files, kind: str) -> bool:
    return any(one.split and one.suits(kind) for one in _lists(files))


def single(files: Files, kind: str) -> bool:
    return any(not one.split and one.suits(kind) for one in _lists(files))


def passed_over(files: Files) -> list[str]:
    """A remark on files that are named like a split's list but are none."""
    taken = {one.name for one in _lists(files)}
    unused = [name for name in _candidates(files) if _split_of(name) and name not in taken]
    return [f"Not read, for want of images with labels or masks: {some(unused)}."] if unused else []


def read(files: Files, kind: str, classes: Classes) -> Dataset:
    lists = _lists(files)
    for split in dict.fromkeys(one.split for one in lists):
        if len(rivals := [one.name for one in lists if one.split == split]) > 1:
            raise UserError(
                f"{files.path} has several lists of the same samples: {some(rivals)}. "
                "Keep one, or give that file itself as --data_dir."
            )
    files.opened.update(one.name for one in lists)
    if kind == "classification":
        rows = [(cells, one.split) for one in lists for _, cells in one.rows if "label" in cells]
        train = [c for c, split in rows if (split_named(c.get("split", "")) or split) == "train"]
        classes = classes.or_named_by(c["label"] for c in train or [c for c, _ in rows])
    problems, entries = Problems(files.path), []
    first_seen: dict[str, Entry] = {}
    for one in lists:
        for row, cells in one.rows:
            with problems.at(row.where):
                entry = _entry(files, row, cells, one, kind, classes)
                earlier = first_seen.setdefault(entry.image, entry)
                if (earlier.label, earlier.mask) != (entry.label, entry.mask):
                    raise UserError(f"{earlier.where} says otherwise of {entry.image}. Keep one.")
                entries.append(entry)
    note = f"The samples are those listed in {some(one.name for one in lists)}."
    return scan(files, entries, kind, problems, classes, [note])


def _entry(
    files: Files, row: Row, cells: dict[str, str], one: _List, kind: str, classes: Classes
) -> Entry:
    split = one.split
    wanted = {"classification": ["label"], "segmentation": ["mask"]}.get(kind, ["label", "mask"])
    if "image" not in cells or not any(column in cells for column in wanted):
        raise UserError(
            f"expected an image and its {' or '.join(wanted)}, not {list(row.cells)}. "
            "Put quotes around cells with commas or spaces, and name further columns in a header."
        )
    if "split" in cells and not (split := split_named(cells["split"])):
        raise UserError(f"unknown split {cells['split']!r}. Write train, val or test.")
    label: int | None = NO_LABEL
    if "label" in wanted and "label" in cells:
        label = _verdict(cells["label"]) if kind == "defect" else classes.index(cells["label"])
    if label is None:
        raise UserError(f"unknown label {cells['label']!r}. Write good or defect, or 0 or 1.")
    image = locate(files, cells["image"], one.name, split, mask=False)
    has_mask = "mask" in wanted and "mask" in cells
    mask = locate(files, cells["mask"], one.name, split, mask=True) if has_mask else None
    return Entry(image, mask, label, cells.get("group", ""), split or "train", row.where)


def _verdict(label: str) -> int | None:
    number = whole_number(label)
    return _FLAGS.get(keyword(label) if number is None else str(number), verdict_named(label))


def _split_of(name: str) -> str | None:
    return split_named(posixpath.splitext(posixpath.basename(name))[0])


def _candidates(files: Files) -> list[str]:
    names = [files.chosen] if files.chosen else files.names
    return [name for name in names if name.lower().endswith((".csv", ".tsv", ".txt"))]


@lru_cache(maxsize=1)  # Asked several times while one data set is being recognised.
def _lists(files: Files) -> list[_List]:
    """The splits' lists or, failing those, the lists at the root that name labels or masks."""
    names = _candidates(files)
    per_split = [name for name in names if _split_of(name)]
    others = [
        name
        for name in names
        if "/" not in name and name not in per_split
        if files.chosen or name.lower() == "labels.txt" or not name.lower().endswith(".txt")
        if files.chosen or not _RESULTS.search(name)
    ]
    for group in (per_split, others):
        lists = [_read_list(files, name) for name in group]
        if lists := [one for one in lists if any(map(one.suits, ("classification", "defect")))]:
            return lists if files.chosen or group is per_split else _without_strays(files, lists)
    return []


def _without_strays(files: Files, lists: list[_List]) -> list[_List]:
    """A table of scores or credits gives way to whatever else labels the images."""
    half = sum(map(is_image, files.names)) / 2
    sure = [
        one
        for one in lists
        if not one.guessed or ("label" in one.name.lower() and len(one.rows) > half)
    ]
    if sure or pair_masks(files).masks or class_folders.matches(files, "classification"):
        return sure
    return lists


def _read_list(files: Files, name: str) -> _List:
    data, split = files.read(name), _split_of(name)
    table = read_table(data, name, _HEADINGS, lambda cells: any(map(is_image, cells)))
    headed = table.columns.keys()
    if not any(is_image(cell) for row in table.rows for cell in row.cells):
        table = _with_suffixes(files, read_table(data, name, _ID_HEADINGS, lambda _: False), split)
    rows = [(row, _cells(table, row)) for row in table.rows]
    if not any(is_image(cells.get("image", "")) for _, cells in rows):
        rows = []
    sure = "image" in headed and any("mask" in cells for _, cells in rows)
    sure |= "label" in headed and (not table.columns.keys() - headed)
    return _List(name, split, rows, guessed=bool(table.columns) and not sure)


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


def _cells(table: Table, row: Row) -> dict[str, str]:
    """A row's cells by column: as the header says, or else by what they look like."""
    cells = table.named(row)
    if "image" not in table.columns or len(table.columns) == 1:
        cells |= _recognise(row.cells, taken=cells)
    if is_image(cells.get("label", "")):  # Segmentation lists often head their masks "label".
        cells.setdefault("mask", cells.pop("label"))
    blank = [key for key in ("mask", "group") if keyword(cells.get(key, "")) in _NOTHING]
    return {key: cell for key, cell in cells.items() if key not in blank}


def _recognise(cells: Sequence[str], taken: dict[str, str]) -> dict[str, str]:
    found = dict(zip(("image", "mask"), filter(is_image, cells), strict=False))
    rest = [cell for cell in cells if cell and cell not in (*found.values(), *taken.values())]
    splits = [cell for cell in rest if split_named(cell)]
    if splits and (len(rest) > 1 or "mask" in found):  # Alone, "train" is a class.
        found["split"] = splits[-1]
        rest.remove(splits[-1])
    if len(rest) == 1:
        found["label"] = rest[0]
    elif rest:
        found["unclear"] = rest[0]
    return found | taken
