"""Lists of images with labels or masks: one list a split, or one CSV of everything."""

from __future__ import annotations

import posixpath
from contextlib import suppress
from dataclasses import replace
from functools import partial

from towers.data.io.files import Files
from towers.data.io.lists import Row
from towers.data.io.problems import BadFile, some
from towers.data.layouts import columns
from towers.data.layouts.columns import Cells
from towers.data.layouts.folders import split_named, verdict_in, verdict_of
from towers.data.layouts.layout import KINDS, WRITTEN, Layout
from towers.data.layouts.locating import locate, nearest
from towers.data.layouts.pairing import is_photo, pair_masks
from towers.data.layouts.tables import (
    ImageList,
    is_good,
    is_unlabelled,
    lists_of_all,
    lists_of_splits,
)
from towers.data.scan.classes import Classes
from towers.data.scan.listing import Entry, Listing
from towers.data.source import NO_LABEL
from towers.errors import UserError

_LEAST_SERIALS = 3  # Fewer are a camera's or a line's, and could not be divided.


def _lists(files: Files, per_split: bool) -> list[ImageList]:
    return files.once(lists_of_splits if per_split else lists_of_all)


def _fits(per_split: bool, files: Files, kind: str) -> str:
    names = [one.name for one in _lists(files, per_split) if one.suits(kind)]
    return f"images with labels or masks are listed in {some(names)}" * bool(names)


def _read(per_split: bool, files: Files, listing: Listing) -> None:
    lists = _lists(files, per_split)
    for split in dict.fromkeys(one.split for one in lists):
        if len(rivals := [one.name for one in lists if one.split == split]) > 1:
            raise UserError(
                f"{files.path} has several lists of the same samples: {some(rivals)}. "
                "Keep one, or give that file itself as --data_dir."
            )
    listing.used.update(one.name for one in lists)
    listing.notes.append(f"The samples are those listed in {some(one.name for one in lists)}.")
    # A class may well be called NA, if the class list says so.
    lists = [_without_voids(files, one, listing.classes) for one in lists]
    lists = _grouped_by_serial(lists, listing)
    if listing.kind == "classification":
        listing.classes = _classes(files, lists, listing.classes)
    first_seen: dict[str, Entry] = {}
    failed = [image for one in lists for image in _read_rows(files, one, listing, first_seen)]
    if failed and not any(failed) and not listing.entries:
        _refuse_other_names(files, lists[0])
    spoilt = set(failed)
    listing.entries = _with_masks_joined([e for e in listing.entries if e.image not in spoilt])
    if listing.kind == "defect" and not any(one.column("mask") for one in lists):
        listing.entries = with_paired_masks(files, listing.entries)


def _read_rows(
    files: Files, one: ImageList, listing: Listing, first_seen: dict[str, Entry]
) -> list[str]:
    """Returns the image of each row that fails, or "" where there is none."""
    listing.notes += columns.remarks(one.table, one.rows, listing.kind)
    faults, failed = columns.gaps(one.rows, bool(one.split)), []
    if listing.kind == "defect":
        faults += columns.doubts(one.table, one.rows)
    for where, what in faults:
        listing.problems.add(where, what)
    starts = {_outer_folder(files, cells.get("image", "")) for _, cells in one.rows}
    for row, cells in one.rows:
        try:
            entry = _entry(files, row, cells, one, listing)
            outer = _outer_folder(files, cells["image"])
            if outer and len(starts) > 1 and listing.is_reviewed:
                raise BadFile(f"the folder {outer} does not exist. Add it, or remove the line.")
            earlier = first_seen.setdefault(entry.image, entry)
            if earlier.label != entry.label or (
                earlier.masks != entry.masks and earlier.split != entry.split
            ):
                raise UserError(f"{earlier.where} says otherwise of {entry.image}. Keep one.")
            listing.entries.append(entry)
        except UserError as error:
            listing.problems.record(row.where, error)
            failed.append("")
            with suppress(UserError):
                if len(starts) > 1 and _outer_folder(files, cells.get("image", "")):
                    continue
                split = split_named(cells.get("split", "")) or one.split
                failed[-1] = locate(files, cells.get("image", "/"), one.name, split, mask=False)
    return failed


def _outer_folder(files: Files, written: str) -> str:
    """The folder that a path starts from, if the data lacks it. One such may wrap all the data."""
    top, slash, _ = posixpath.normpath(written.replace("\\", "/")).partition("/")
    is_known = (
        top in ("", "..", files.root_name) or ":" in top or top.lower() in files.once(_folders)
    )
    return top if slash and not is_known else ""


def _folders(files: Files) -> set[str]:
    paths = {name.rpartition("/")[0].lower() for name in files.names}
    return {folder for path in paths for folder in path.split("/")}


def _refuse_other_names(files: Files, one: ImageList) -> None:
    if files.images and (written := one.column("image")) and "." not in written[0][:2]:
        raise UserError(
            f"{one.name} lists {some(written, 2)}, but the data has none of them. The nearest to "
            f"the first is {nearest(files, written[0])}. Write the names as the files have them."
        )


def _grouped_by_serial(lists: list[ImageList], listing: Listing) -> list[ImageList]:
    serials = [serial for one in lists for serial in one.column("serial")]
    are_parts = _LEAST_SERIALS <= len(set(serials)) < len(serials)
    if not (are_parts and listing.is_reviewed) or any(one.column("group") for one in lists):
        return lists
    listing.notes.append("Rows with the same serial number are one part, and stay in one split.")

    def grouped(cells: Cells) -> Cells:
        return cells | {"group": cells["serial"]} if "serial" in cells else cells

    return [replace(one, rows=[(row, grouped(c)) for row, c in one.rows]) for one in lists]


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


def _without_voids(files: Files, one: ImageList, classes: Classes) -> ImageList:
    is_void = columns.has_no_value
    cells = {cell for _, row in one.rows for cell in row.values()}
    voids = set(filter(is_void, cells)) - {*classes.names, *classes.expected}
    rows = [(row, {k: v for k, v in cells.items() if v not in voids}) for row, cells in one.rows]
    return replace(one, rows=rows)


def _classes(files: Files, lists: list[ImageList], listed: Classes) -> Classes:
    labels = [
        (label, split_named(cells.get("split", "")) or one.split)
        for one in lists
        for _, cells in one.rows
        if (label := cells.get("label", cells.get("class")))
        if "also" not in one.table.columns or not is_unlabelled(label)
    ]
    train = {label for label, split in labels if split == "train"}
    every = {label for label, _ in labels}
    listed.refuse_title(*listed.used_by(every))
    return listed.or_named_by(train or every)


def _entry(files: Files, row: Row, cells: Cells, one: ImageList, listing: Listing) -> Entry:
    split, kind = one.split, listing.kind
    wanted = {"classification": ["label"], "segmentation": ["mask"]}.get(kind, ["label", "mask"])
    if "also" in one.table.columns:
        _check_one_hot(cells, kind)
    if "class" in cells and "mask" not in one.table.columns:
        verdict = "good" if is_good(cells["class"]) else "defect"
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


def _check_one_hot(cells: Cells, kind: str) -> None:
    marked = [cells.get("class", ""), *filter(None, cells.get("also", "").split(", "))]
    if not marked[0] or any(map(is_unlabelled, marked)):
        raise BadFile(f"{cells['image']} has no class. Label it, or remove the line.")
    if len(marked) > 1 and (kind != "defect" or any(map(is_good, marked))):
        raise BadFile(f"{cells['image']} has the classes {some(marked)}. Keep one.")


def _by_good_column(cells: Cells) -> Cells:
    """Beside it, a label is the kind of defect, or else must agree."""
    label = cells.get("label", cells["good"])
    if verdict_in(label) is None:
        return {"kind": label} | cells | {"label": cells["good"]}
    if verdict_in(label) != verdict_of(cells["good"]):
        raise UserError(f"one column says {cells['good']}, and the label {label!r}. Correct one.")
    return cells | {"label": label}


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
