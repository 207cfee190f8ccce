"""Lists of images with labels or masks: one list a split, or one CSV of everything."""

from __future__ import annotations

import posixpath
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from towers.data.io.files import Files
from towers.data.io.images import is_image
from towers.data.io.lists import Row, Table, read_table
from towers.data.io.problems import some
from towers.data.layouts import class_folders, columns
from towers.data.layouts.annotations.run_lists import holds_runs
from towers.data.layouts.columns import Cells
from towers.data.layouts.folders import (
    split_named,
    split_within,
    verdict_in,
    verdict_named,
    verdict_of,
)
from towers.data.layouts.layout import KINDS, WRITTEN, Layout
from towers.data.layouts.locating import locate, with_suffix
from towers.data.layouts.pairing import is_photo, pair_masks
from towers.data.scan.classes import Classes, is_background
from towers.data.scan.listing import Entry, Listing
from towers.data.source import NO_LABEL
from towers.errors import UserError

_MOST_SNIFFED = 20


@dataclass(frozen=True)
class _List:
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
        return (
            bool(masks) or 2 * verdicts.count(None) < len(verdicts) or any(map(_is_good, classes))
        )


def _fits(per_split: bool, files: Files, kind: str) -> str:
    names = [one.name for one in _lists(files, per_split) if one.suits(kind)]
    return f"images with labels or masks are listed in {some(names)}" * bool(names)


def passed_over(files: Files) -> list[str]:
    """A remark on tables, and files that are named like a split's list, that are not taken."""
    taken = {one.name for per_split in (True, False) for one in _lists(files, per_split)}
    names = [n for n in _candidates(files) if _split_of(n) or not n.lower().endswith(".txt")]
    unused = [name for name in names if name not in taken and not holds_runs(files, name)]
    remark = (
        f"Not read, for want of images with labels or masks: {some(unused)}. A list needs a column "
        "of images and one of labels or masks. To use one in a subfolder, give it as --data_dir."
    )
    return [remark] if unused else []


def on_unused_splits(files: Files, unused: Sequence[str]) -> list[str]:
    """A published split may lie in a subfolder, where no list is looked for."""
    found = []
    for name in [n for n in unused if n.lower().endswith((".csv", ".tsv"))][:_MOST_SNIFFED]:
        with suppress(UserError):
            one = _read_list(files, name)
            found += [name] * bool(one.column("split") and any(map(one.suits, KINDS)))
    warning = (
        f"Warning: the split in {some(found)} is not used. To use it, give that file itself as "
        "--data_dir, after unpacking any zip."
    )
    return [warning] if found and not files.chosen else []


def _read(per_split: bool, files: Files, listing: Listing) -> None:
    lists = _lists(files, per_split)
    for split in dict.fromkeys(one.split for one in lists):
        if len(rivals := [one.name for one in lists if one.split == split]) > 1:
            raise UserError(
                f"{files.path} has several lists of the same samples: {some(rivals)}. "
                "Keep one, or give that file itself as --data_dir."
            )
    files.opened.update(one.name for one in lists)
    listing.notes.append(f"The samples are those listed in {some(one.name for one in lists)}.")
    # A class may well be called NA, if the class list says so.
    lists = [_without_voids(files, one, listing.classes) for one in lists]
    if listing.kind == "classification":
        listing.classes = _classes(files, lists, listing.classes)
    first_seen: dict[str, Entry] = {}
    for one in lists:
        listing.notes += columns.remarks(one.table, one.rows, listing.kind)
        faults = columns.gaps(one.rows, bool(one.split))
        if listing.kind == "defect":
            faults += columns.doubts(one.table, one.rows)
        for where, what in faults:
            listing.problems.add(where, what)
        for row, cells in one.rows:
            with listing.problems.at(row.where):
                entry = _entry(files, row, cells, one, listing)
                earlier = first_seen.setdefault(entry.image, entry)
                if earlier.label != entry.label or (
                    earlier.masks != entry.masks and earlier.split != entry.split
                ):
                    raise UserError(f"{earlier.where} says otherwise of {entry.image}. Keep one.")
                listing.entries.append(entry)
    listing.entries = _with_masks_joined(listing.entries)
    if listing.kind == "defect" and not any(one.column("mask") for one in lists):
        listing.entries = with_paired_masks(files, listing.entries)


def with_paired_masks(files: Files, entries: list[Entry]) -> list[Entry]:
    """A list of labels leaves the masks to be found by their names."""
    masks_of, listed = pair_masks(files).masks_of, {entry.image for entry in entries}
    found = [tuple(m for m in masks_of.get(e.image, ()) if m not in listed) for e in entries]
    first = next(filter(None, found), ())
    if not first or is_photo(files, first[0]):
        return entries
    return [replace(entry, masks=masks) for entry, masks in zip(entries, found, strict=True)]


def _with_masks_joined(entries: list[Entry]) -> list[Entry]:
    """Rows that give one image different masks are one sample."""
    masks: dict[str, dict[str, None]] = {}
    for entry in entries:
        masks.setdefault(entry.image, {}).update(dict.fromkeys(entry.masks))
    several = {entry.image for entry in entries if entry.masks != tuple(masks[entry.image])}
    joined = {
        e.image: replace(e, masks=tuple(masks[e.image])) for e in entries if e.image in several
    }
    return [*(entry for entry in entries if entry.image not in several), *joined.values()]


def _without_voids(files: Files, one: _List, classes: Classes) -> _List:
    is_void = columns.has_no_value
    cells = {cell for _, row in one.rows for cell in row.values()}
    voids = set(filter(is_void, cells)) - {*classes.names, *classes.expected}
    rows = [(row, {k: v for k, v in cells.items() if v not in voids}) for row, cells in one.rows]
    return replace(one, rows=rows)


def _classes(files: Files, lists: list[_List], listed: Classes) -> Classes:
    labels = [
        (label, split_named(cells.get("split", "")) or one.split)
        for one in lists
        for _, cells in one.rows
        if (label := cells.get("label", cells.get("class")))
    ]
    train = {label for label, split in labels if split == "train"}
    every = {label for label, _ in labels}
    listed.refuse_title(*listed.used_by(every))
    return listed.or_named_by(train or every)


def _entry(files: Files, row: Row, cells: Cells, one: _List, listing: Listing) -> Entry:
    split, kind = one.split, listing.kind
    wanted = {"classification": ["label"], "segmentation": ["mask"]}.get(kind, ["label", "mask"])
    if "class" in cells and "mask" not in one.table.columns:
        verdict = "good" if _is_good(cells["class"]) else "defect"
        cells = {"label": verdict if kind == "defect" else cells["class"]} | cells
    if kind == "defect" and "good" in cells:
        cells = _by_good_column(cells)
    if kind == "defect" and {"label", "mask"} <= set(cells) and verdict_in(cells["label"]) is None:
        # The mask gives the verdict, and such a label gives the kind.
        cells = {"kind": cells["label"]} | {key: cells[key] for key in cells if key != "label"}
    if "image" not in cells or not any(column in cells for column in wanted):
        raise UserError(
            f"expected an image and its {' or '.join(wanted)}, not {list(row.cells)}. Fill in what "
            "is missing, quote cells with commas or spaces, and name further columns in a header."
        )
    if "split" in cells and not (split := split_named(cells["split"])):
        raise UserError(f"unknown split {cells['split']!r}. Write train, val or test.")
    label = NO_LABEL
    if "label" in wanted and "label" in cells:
        label = (verdict_of if kind == "defect" else listing.classes.index)(cells["label"])
    image = locate(files, cells["image"], one.name, split, mask=False)
    has_mask = "mask" in wanted and "mask" in cells
    masks = (locate(files, cells["mask"], one.name, split, mask=True),) if has_mask else ()
    group, defect = cells.get("group", ""), cells.get("kind", "")
    return Entry(image, masks, label, group, split or "train", row.where, defect)


def _by_good_column(cells: Cells) -> Cells:
    """Beside it, a label is the kind of defect, or else must agree."""
    label = cells.get("label", cells["good"])
    if verdict_in(label) is None:
        return {"kind": label} | cells | {"label": cells["good"]}
    if verdict_in(label) != verdict_of(cells["good"]):
        raise UserError(f"one column says {cells['good']}, and the label {label!r}. Correct one.")
    return cells | {"label": label}


def _is_good(kind: str) -> bool:
    return verdict_named(kind) == 0 or is_background(kind)


def _split_of(name: str) -> str | None:
    return split_named(posixpath.splitext(posixpath.basename(name))[0])


def _candidates(files: Files) -> list[str]:
    names = [files.chosen] if files.chosen else files.names
    return [name for name in names if name.lower().endswith((".csv", ".tsv", ".txt"))]


def _lists(files: Files, per_split: bool) -> list[_List]:
    return files.once(lists_of_splits if per_split else _lists_at_the_root)


def lists_of_splits(files: Files) -> list[_List]:
    return _labelling(files, [name for name in _candidates(files) if _split_of(name)])


def _lists_at_the_root(files: Files) -> list[_List]:
    """A table of scores or credits gives way to whatever else labels the images."""
    names = [name for name in _candidates(files) if not _split_of(name)]
    if files.chosen:
        return _labelling(files, names)
    names = [
        name
        for name in names
        if "/" not in name and not columns.RESULTS.search(name)
        if name.lower() == "labels.txt" or not name.lower().endswith(".txt")
    ]
    if files.once(lists_of_splits):  # Then val_old.csv is another of those, and no list of all.
        names = [name for name in names if not split_within(name)]
    lists, half = _labelling(files, names), sum(map(is_image, files.names)) / 2
    sure = [
        one
        for one in lists
        if not one.guessed or ("label" in one.name.lower() and len(one.rows) > half)
    ]
    if sure or not lists or files.once(lists_of_splits):
        return sure
    has_labels = pair_masks(files).masks or class_folders.LAYOUT.fits(files, "classification")
    return [] if has_labels else lists


def _labelling(files: Files, names: list[str]) -> list[_List]:
    lists = [_read_list(files, name) for name in names if not holds_runs(files, name)]
    return [one for one in lists if any(map(one.suits, ("classification", "defect")))]


def _read_list(files: Files, name: str) -> _List:
    text, split, headings = files.text(name), _split_of(name), columns.headings()
    table = read_table(text, name, headings, lambda cells: any(map(is_image, cells)))
    headed = table.columns.keys()
    if not any(is_image(cell) for row in table.rows for cell in row.cells):
        table = _with_suffixes(files, _table_of_ids(text, name, headings), split)
    rows = [(row, columns.cells_of(table, row)) for row in table.rows]
    if not any(is_image(cells.get("image", "")) for _, cells in rows):
        rows = []
    sure = "image" in headed and any("mask" in cells for _, cells in rows)
    sure |= bool(headed & {"label", "good"}) and (not table.columns.keys() - headed)
    return _List(name, split, table, rows, guessed=bool(table.columns) and not sure)


def _table_of_ids(text: str, name: str, headings: columns.Headings) -> Table:
    """No row shows where the data begins, and one such as `7,good` must not pass for a header."""
    for known in (headings, columns.PLAIN_HEADINGS):
        known = {**known, "image": (*known["image"], *columns.ID_HEADINGS)}
        if "image" in (table := read_table(text, name, known, lambda _: False)).columns:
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


PER_SPLIT = Layout(
    "lists",
    partial(_read, True),
    ("classification", "segmentation", "defect"),
    "a list per split",
    "train.txt and val.txt, or train_set.csv and eval_set.csv, with rows of `image label` or "
    "`image mask`",
    partial(_fits, True),
    WRITTEN,
)
SINGLE = Layout(
    "csv",
    partial(_read, False),
    KINDS,
    "one CSV",
    "columns image, label or mask or both, and optionally kind, group and split",
    partial(_fits, False),
    WRITTEN,
)
