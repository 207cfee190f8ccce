"""What a table that no layout has read says of the samples: splits, groups, labels or nothing."""

from __future__ import annotations

import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import compress

from towers.data.io.files import Files
from towers.data.io.images import is_image
from towers.data.io.lists import Row, keyword
from towers.data.layouts.annotations.finding import namesakes
from towers.data.layouts.columns import HEADINGS, ID_HEADINGS, verdict_headed
from towers.data.layouts.folders import flag_of, split_named, stem_of, verdict_named
from towers.data.layouts.pairing import pair_masks
from towers.data.scan.listing import Entry, Listing
from towers.data.source import NO_LABEL

Column = dict[str, str]  # A cell for each image.

_NO_LABEL = re.compile(
    r"(image|img|file)?(width|height|w|h|size|bytes|depth|channels|format|mode|id|index|idx)"
    r"|.*(author|photographer|licen[cs]e|credit|source|url|date|time|hash|md5|sha\d*|checksum).*"
    r"|.*(caption|text|prompt|description|camera|exposure|score|probability|confidence).*|"
)
_OF_LABELS = re.compile(r".*(label|class|categor|defect|verdict|result|status|grade|mask).*")


@dataclass
class SideTable:
    images: set[str] = field(default_factory=set)  # The samples that it names.
    is_bare: bool = False  # It holds nothing but their names.
    splits: Column = field(default_factory=dict)
    groups: Column = field(default_factory=dict)
    dissent: str = ""  # The column that may hold other labels than the samples have.


class Samples:
    """A listing's entries, by the ways in which tables name them."""

    def __init__(self, files: Files, listing: Listing) -> None:
        self.files, self.listing = files, listing
        self._photos = pair_masks(files).masks_of
        self.entries = {entry.image: entry for entry in listing.entries}

    def called(self, written: str, table: str) -> list[str]:
        """By a path, a name, or a name without its suffix. The nearest to the table count."""
        path = written.replace("\\", "/").lower()
        alike = namesakes(self.files, path if is_image(path) else f"{path}.")
        photos = [name for name in alike if name in self.entries or name in self._photos]
        folder = "/".join(path.split("/")[-2:-1])
        photos = [name for name in photos if f"/{name.lower()}".split("/")[-2] == folder] or photos
        if len(photos) > 1:
            shared = [len(posixpath.commonpath([name, table])) for name in photos]
            photos = list(compress(photos, (length == max(shared) for length in shared)))
        return photos if all(name in self.entries for name in photos) else []

    def label(self, entry: Entry) -> int:
        is_marked = bool(entry.masks or (entry.drawing and entry.drawing.shapes))
        return int(is_marked) if entry.label == NO_LABEL else entry.label


def read_side_table(rows: Sequence[Row], samples: Samples) -> SideTable:
    if (at := _column_of_names(rows, samples)) is None:
        return SideTable()
    named = [(row, samples.called("".join(row.cells[at : at + 1]), row.file)) for row in rows]
    start = next(number for number, (_, images) in enumerate(named) if images)
    header = (
        rows[start - 1].cells if start and not any(map(is_image, rows[start - 1].cells)) else ()
    )
    table = SideTable({image for _, images in named for image in images})
    columns = defaultdict[int, Column](dict)
    for row, images in named:
        for place, cell in enumerate(row.cells):
            if place != at and cell and len(images) == 1:
                columns[place][images[0]] = cell
    table.is_bare = all(len(row.cells) == 1 for row, images in named if images)
    if split := split_named(stem_of(rows[0].file)):
        table.splits = {images[0]: split for _, images in named if len(images) == 1}
    if not (table.is_bare or columns) and table.images & samples.listing.presumed:
        table.dissent = "its columns"  # Its names fit several images, so nothing can be compared.
    for place, column in columns.items():
        heading = "".join(header[place : place + 1])
        if all(map(split_named, column.values())):
            table.splits = {image: str(split_named(cell)) for image, cell in column.items()}
        elif _is_headed(heading, "group", "serial"):
            table.groups = column
        elif _may_be_labels(heading, column, samples) and not _agrees(heading, column, samples):
            table.dissent = f"its column {heading or place + 1!r}"
    return table


def _is_headed(heading: str, *names: str) -> bool:
    return any(re.fullmatch(one, keyword(heading)) for name in names for one in HEADINGS[name])


def _column_of_names(rows: Sequence[Row], samples: Samples) -> int | None:
    """Numbers name images only alone, or below a heading that says so."""
    for at in range(max((len(row.cells) for row in rows[:20]), default=0)):
        cells = ["".join(row.cells[at : at + 1]) for row in rows]
        hits = [cell for cell in cells if samples.called(cell, rows[0].file)]
        is_headed = _is_headed(cells[0], "image") or keyword(cells[0]) in ID_HEADINGS
        is_alone = all(len(row.cells) == 1 for row in rows)
        are_ids = is_headed or is_alone or not all(stem_of(cell).isdecimal() for cell in hits)
        if any(map(is_image, hits)) or (
            are_ids and 2 * len(hits) >= len(rows) - is_headed and hits
        ):
            return at
    return None


def is_label_heading(heading: str) -> bool:
    return _is_headed(heading, "label", "good", "kind") or bool(
        _OF_LABELS.fullmatch(keyword(heading))
    )


def _may_be_labels(heading: str, column: Column, samples: Samples) -> bool:
    values = set(column.values())
    if heading and _NO_LABEL.fullmatch(keyword(heading)):
        return False
    if is_label_heading(heading) or any(verdict_named(value) is not None for value in values):
        return True
    repeats = len(values) <= max(2, len(column) / 2)
    return repeats and not samples.listing.presumed.isdisjoint(column)


def _agrees(heading: str, column: Column, samples: Samples) -> bool:
    """Each value names its images' label, or at least never occurs with two labels."""
    listing, labels = samples.listing, defaultdict[str, set[int]](set)
    for image, value in column.items():
        if not (listing.kind != "classification" and samples.entries[image].masks):
            labels[value].add(samples.label(samples.entries[image]))
    meant = {value: _meaning(heading, value, listing) for value in labels}
    if any(len(own) > 1 or meant[value] not in (None, *own) for value, own in labels.items()):
        return False
    is_telling = len(set().union(*labels.values())) > 1 or None not in meant.values()
    return is_telling or listing.presumed.isdisjoint(column)


def _meaning(heading: str, value: str, listing: Listing) -> int | None:
    if listing.kind == "classification":
        names = [keyword(name) for name in listing.classes.names]
        return names.index(keyword(value)) if keyword(value) in names else None
    flag, yes = flag_of(value), verdict_headed(heading)
    return verdict_named(value) if flag is None else int(flag == (1 if yes is None else yes))
