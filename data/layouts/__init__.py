"""Finds out how a data set is laid out, and reads it."""

from __future__ import annotations

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Protocol

from towers.config.fields import refuse_unknown
from towers.config.references import find
from towers.data.io import storage
from towers.data.io.files import Files
from towers.data.io.lists import keyword
from towers.data.io.options import Reading
from towers.data.io.problems import Problems, some
from towers.data.layouts import class_folders, cvat, listed, packed, paired, records, verdicts
from towers.data.layouts.annotations import (
    coco,
    cvat_xml,
    hugging_face,
    label_studio,
    labelme,
    run_lists,
    supervisely,
    via,
    voc,
    yolo,
)
from towers.data.layouts.folders import verdict_of
from towers.data.layouts.layout import FOLDERS, KINDS, LAST_RESORT, WRITTEN, Layout
from towers.data.layouts.refusals import contents, what_was_found
from towers.data.layouts.review.accounting import account
from towers.data.manifest import Manifest
from towers.data.scan.class_lists import read_classes
from towers.data.scan.comparing import difference_of
from towers.data.scan.listing import Listing
from towers.data.scan.scanner import scan
from towers.data.source import Dataset, Findings
from towers.errors import UserError

LAYOUTS = (
    records.LAYOUT,
    listed.PER_SPLIT,
    listed.SINGLE,
    coco.LAYOUT,
    yolo.LAYOUT,
    labelme.LAYOUT,
    cvat_xml.LAYOUT,
    label_studio.LAYOUT,
    via.LAYOUT,
    supervisely.LAYOUT,
    hugging_face.LAYOUT,
    cvat.LAYOUT,
    voc.LAYOUT,
    run_lists.LAYOUT,
    packed.IDX,
    verdicts.MVTEC,
    verdicts.LAYOUT,
    class_folders.LAYOUT,
    paired.APART,
    paired.BESIDE,
    packed.NPZ,
    verdicts.ALL_GOOD,
)

_OF_FOLDERS = (class_folders.LAYOUT, verdicts.LAYOUT, verdicts.MVTEC, verdicts.ALL_GOOD)
_TEXTS = (".txt", ".csv", ".json", ".xml", ".yaml")

Fit = tuple[Layout, str]  # With the reason why it fits.


class Remembered(Protocol):
    """What a run knows of how its files were read."""

    def open(self, files: Files) -> Dataset | None:
        """Returns None if these are other files."""


def open_dataset(
    path: str | os.PathLike[str],
    kind: str | None,
    classes: Sequence[str] | None = None,
    reading: Reading | None = None,
    manifest: Remembered | None = None,
) -> Dataset:
    """Reads a folder or zip as data of one of the KINDS, and checks every file in it.

    Without a `kind`, it takes the likeliest, which the data set's findings then name.
    `classes` are a trained run's class names, for data that the run is evaluated on. The data
    may lack some or order them otherwise; its samples get the run's indices. Files that the run's
    `manifest` describes are read as it says.
    """
    if kind not in (*KINDS, None):
        raise UserError(f"No reader knows {kind!r} data. The kinds are {', '.join(KINDS)}.")
    reading = replace(reading or Reading(), classes=tuple(classes or ()))
    files = _open_files(path, reading)
    if known := manifest and manifest.open(files):
        return replace(known, name=data_name(files.path), reading=reading)
    files.fetch(files.with_suffix(*_TEXTS))
    kind = kind or _likeliest_kind(files)
    fitting = [_named(files, kind)] if reading.layout else detect(files, kind)
    if not fitting:
        found = what_was_found(files, [kind], _guess(files))
        raise UserError(f"No {kind} data was found in {files.path!r}. {found}")
    (layout, reason), *others = fitting
    rivals = [fit for fit in others if fit[0].rank == layout.rank]
    dataset = _read_agreed(files, kind, (layout, reason), rivals)
    # A list of masks only repeats what their folders say.
    has_shapes = layout.kinds[0] == "defect" and layout is not listed.SINGLE
    lower = [one for one, _ in others if LAST_RESORT < one.rank < WRITTEN]
    outranked = [one for one in lower if has_shapes or len(one.kinds) == 1]
    if layout.rank == WRITTEN and outranked:
        note = (
            f"The labels come from the layout {layout.name}, not from the folders' names. "
            f"To go by those, give --layout {outranked[0].name}."
        )
        dataset = replace(dataset, notes=(*dataset.notes, note))
    return dataset


def detect(files: Files, kind: str) -> list[Fit]:
    """The layouts that fit, the highest rank first."""
    fitting: list[Fit] = []
    for layout in (*LAYOUTS, class_folders.ONE_CLASS) if files.reading.classes else LAYOUTS:
        if fitting and layout.rank < fitting[0][0].rank != WRITTEN:
            break
        if kind in layout.kinds and (reason := layout.fits(files, kind)):
            fitting.append((layout, reason))
    return fitting


def _likeliest_kind(files: Files) -> str:
    if guess := _guess(files):
        return guess[0]
    if files.reading.layout:
        return layout_named(files.reading.layout).kinds[0]  # Reading it says what is missing.
    raise UserError(f"No data was found in {files.path!r}. {what_was_found(files, KINDS)}")


def layout_named(name: str) -> Layout:
    if ":" in name:
        if not isinstance(layout := find(name, {}, "layout"), Layout):
            raise UserError(f"{name} is no towers.Layout. Name one at the top level of its file.")
        return replace(layout, title=layout.title or layout.name)
    known = {keyword(word): one for one in LAYOUTS for word in (one.title, one.name)}
    if keyword(name) not in known:
        refuse_unknown([name], [*(one.name for one in LAYOUTS), "file.py:NAME"], "layout")
    return known[keyword(name)]


def _named(files: Files, kind: str) -> Fit:
    layout = layout_named(str(files.reading.layout))
    if kind not in layout.kinds:
        raise UserError(
            f"The layout {layout.name} holds {' or '.join(layout.kinds)} data, not {kind} data. "
            "Give another --layout or --model."
        )
    if not layout.fits(files, kind):
        fitting = some(one.name for one, _ in detect(files, kind)) or "none"
        raise UserError(
            f"{files.path} is not in the layout {layout.name} ({layout.example}). "
            f"{contents(files)} Layouts that fit: {fitting}. Give another --layout, or auto."
        )
    return layout, "--layout names it"


def _read_agreed(files: Files, kind: str, chosen: Fit, rivals: Sequence[Fit]) -> Dataset:
    """The data in the chosen layout, if all others of its rank read it alike."""
    if not rivals:
        return read_as(files, kind, [chosen])[0]
    try:
        dataset, *others = read_as(files, kind, [chosen, *rivals])
        difference = next(filter(None, (difference_of(dataset, other) for other in others)), "")
    except UserError as error:
        difference = f"One of them cannot be read: {error}"
    if difference:
        lines = [f"  --layout {one.name}, since {reason}" for one, reason in (chosen, *rivals)]
        heading = f"{files.path} fits several layouts, which disagree. Choose one:"
        raise UserError("\n".join([heading, *lines, difference]))
    note = f"The layout {some(one.name for one, _ in rivals)} fits too, and gives the same samples."
    return replace(dataset, notes=(*dataset.notes, note))


def read_as(files: Files, kind: str, fits: Sequence[Fit]) -> list[Dataset]:
    """The data in each layout. A file that one of them reads does not count against the others."""
    listings = [_listed(files, kind, layout) for layout, _ in fits]
    used = set().union(*(listing.files_used() for listing, _ in listings))
    datasets = []
    for (layout, reason), (listing, packed_data) in zip(fits, listings, strict=True):
        if listing.is_reviewed and not packed_data and layout is not records.LAYOUT:
            _review(files, listing, layout, used)
        dataset = packed_data or scan(files, listing)
        datasets.append(_described(files, listing, dataset, Findings(layout.name, reason), layout))
    return datasets


def _listed(files: Files, kind: str, layout: Layout) -> tuple[Listing, Dataset | None]:
    classes = replace(read_classes(files, kind), expected=files.reading.classes)
    listing = Listing(kind, files, classes, Problems(files.path, files.reading.skip_bad))
    dataset = layout.read(files, listing)
    if ":" in (files.reading.layout or ""):  # A user's layout has understood whatever it has read.
        listing.used.update(files.checksums)
    return _with_labels(listing), dataset


def _review(files: Files, listing: Listing, layout: Layout, used: set[str]) -> None:
    """Stops at once, since the files that were not read may overturn all that a scan finds."""
    # Naming a layout of folders makes their labels sure. Lacking a mask never makes one sure.
    may_be_named = layout in _OF_FOLDERS or not listing.presumed
    naming = f", or give --layout {layout.name}" if may_be_named else ""
    way_on = f"If such files say nothing of the images, move them away{naming}."
    if account(files, listing, layout.name, used, way_on) and not files.reading.skip_bad:
        listing.problems.raise_if_any(way_on="")


def _described(
    files: Files, listing: Listing, dataset: Dataset, findings: Findings, layout: Layout
) -> Dataset:
    used = listing.files_used()
    unused = [name for name in files.names if name not in used]
    notes = [remark for name, remark in files.remarks.items() if name in used]
    notes += [*dataset.notes, *_on_unused(unused), *listing.problems.notes()]
    skipped = tuple(listing.problems.skipped)
    dataset = replace(
        dataset,
        name=data_name(files.path),
        layout=layout.title,
        notes=tuple(dict.fromkeys(notes)),
        reading=files.reading,
        findings=replace(findings, unused=tuple(unused), skipped=skipped, kind=listing.kind),
    )
    is_of_files = listing.store is files
    return replace(dataset, manifest=Manifest.of(files, dataset, used) if is_of_files else None)


def _with_labels(listing: Listing) -> Listing:
    """Turns the labels that `add` was given into indices, and checks that none is lacking."""
    if listing.kind == "classification" and listing.labels:
        listing.classes = listing.classes.or_named_by(listing.labels.values())
    index = listing.classes.index if listing.kind == "classification" else verdict_of
    for number, entry in enumerate(listing.entries):
        with listing.problems.at(entry.where or entry.image):
            if listing.kind == "segmentation":
                if not (entry.masks or entry.drawing):
                    raise UserError("the image has no mask. Add it, or remove the image.")
            elif number in listing.labels:
                listing.entries[number] = replace(entry, label=index(listing.labels[number]))
            elif listing.kind == "classification" and entry.label < 0:
                raise UserError("the image has no label. Give it one.")
    return listing


def _open_files(path: str | os.PathLike[str], reading: Reading) -> Files:
    path = os.path.expanduser(path)
    if not storage.exists(path):
        raise UserError(f"The data path {path!r} does not exist. Give a folder, a zip or a list.")
    files = Files(path, reading)
    if not files.names:
        raise UserError(f"The data path {path!r} holds no files. Give a folder, a zip or a list.")
    return files


def _guess(files: Files) -> tuple[str, Layout] | None:
    layouts = [layout_named(files.reading.layout)] if files.reading.layout else LAYOUTS
    fits = ((kind, one) for one in layouts for kind in one.kinds if one.fits(files, kind))
    kind, layout = next(fits, ("", None))
    takes_masks = layout and (layout.rank <= FOLDERS or "classification" in layout.kinds)
    if layout in (paired.APART, cvat.LAYOUT) and paired.mostly_unmasked(files):
        kind = "defect"
    if layout and takes_masks and kind == "defect" and "segmentation" in layout.kinds:
        with suppress(UserError):  # A verdict has two classes, so a longer list means otherwise.
            many = len(read_classes(files, "segmentation").names) > 2
            kind = "segmentation" if many and layout.fits(files, "segmentation") else kind
    return (kind, layout) if layout else None


def _on_unused(names: Sequence[str]) -> list[str]:
    """A note on every file that the layout did not read, so that none is dropped silently."""
    by_suffix = defaultdict(list)
    for name in names:
        by_suffix[posixpath.splitext(name)[1].lower() or "without a suffix"].append(name)
    parts = [f"{len(names)} {suffix} ({some(names, 2)})" for suffix, names in by_suffix.items()]
    return [f"Files that are not used: {'; '.join(parts)}."] if parts else []


def data_name(path: str) -> str:
    name = os.path.basename(path.rstrip("/") if storage.is_url(path) else os.path.abspath(path))
    if not storage.is_folder(path):
        name = os.path.splitext(name)[0]
    return re.sub(r"[^\w.]+", "-", name).strip("-.")[:40] or "data"
