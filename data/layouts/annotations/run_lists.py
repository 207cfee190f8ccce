"""A CSV of run-length masks in a column EncodedPixels, as Severstal's steel defects have."""

from __future__ import annotations

import posixpath
import re
from collections import defaultdict

from towers.data.io import shapes
from towers.data.io.files import Files
from towers.data.io.images import is_image
from towers.data.io.lists import Row, Table, read_table, whole_number
from towers.data.io.problems import some
from towers.data.io.shapes import Drawing, Shape
from towers.data.layouts.annotations import collecting as annotated
from towers.data.layouts.columns import ID_HEADINGS, PLAIN_HEADINGS, RESULTS
from towers.data.layouts.folders import split_named, stem_of
from towers.data.layouts.formats import layout_of
from towers.data.layouts.layout import WRITTEN, Layout
from towers.data.layouts.locating import locate, with_suffix
from towers.data.layouts.pairing import pair_masks
from towers.data.layouts.places import place_in
from towers.data.scan.listing import Entry, Listing
from towers.errors import UserError

_HEADINGS = {
    "image": (*PLAIN_HEADINGS["image"], *ID_HEADINGS, "imageidclassid", "imagelabel"),
    "class": ("classid", "class", "classname", "label", "category"),
    "runs": ("encodedpixels",),
}
_WITH_CLASS = re.compile(r"(.+\.[A-Za-z]{3,4})_([^./]+)")  # As in a.jpg_3.


def _lists(files: Files) -> list[str]:
    names = files.with_suffix(".csv", ".tsv")
    names = [n for n in names if (n == files.chosen if files.chosen else not RESULTS.search(n))]
    return [name for name in names if layout_of(files, name) == "rle_csv"]


def _fits(files: Files, kind: str) -> str:
    names = files.once(_lists)
    return f"run-length masks are listed in {some(names)}" * bool(names)


def _read(files: Files, listing: Listing) -> None:
    entries: dict[str, Entry] = {}
    drawn = defaultdict[str, list[Shape]](list)
    for name in files.once(_lists):
        table = read_table(files.text(name), name, _HEADINGS, lambda _: False)
        if not {"image", "runs"} <= table.columns.keys():
            raise UserError(f"{name}: head its columns ImageId, ClassId and EncodedPixels.")
        split = split_named(stem_of(name))
        listing.used.add(name)
        for row in table.rows:
            try:
                image, found = _row(files, table, row, split)
                own = split or place_in(files, image).split or "train"
                entry = Entry(image, split=own, where=name, drawing=Drawing(drawn[image]))
                if (first := entries.setdefault(image, entry).where) != name:
                    raise UserError(f"{first} lists {image} too. Keep one.")
                drawn[image] += found
            except UserError as error:
                listing.lose(row.where, error)
    # Other folders hold test images, whose masks are not public.
    beside = {posixpath.dirname(e.image) for e in entries.values() if e.split == "train"}
    for image in pair_masks(files).masks_of:
        if posixpath.dirname(image) in beside:
            entries.setdefault(image, Entry(image, drawing=Drawing(())))
    listing.entries = list(entries.values())
    listing.notes.append("EncodedPixels are read down the columns, counting from 1.")
    annotated.judge_blanks(files, listing)
    annotated.name_classes(listing)


def _row(files: Files, table: Table, row: Row, split: str | None) -> tuple[str, list[Shape]]:
    cells = table.named(row)
    if not (written := cells.get("image")):
        raise UserError("it names no image. Fill that in.")
    name = cells.get("class", "defect")
    if joined := _WITH_CLASS.fullmatch(written):
        written, name = joined.groups()
    written = written if is_image(written) else with_suffix(files, written, split)
    image = locate(files, written, row.file, split, mask=False)
    if (runs := cells.get("runs", "")).lower() in ("", "-1", "nan"):
        return image, []
    name = name if (number := whole_number(name)) is None else f"class_{number}"
    return image, [Shape(name, "placed_runs", shapes.starts_and_lengths(runs))]


LAYOUT = Layout(
    "rle_csv",
    _read,
    annotated.KINDS,
    "run-length CSV",
    "train_images/a.jpg, and train.csv with the columns ImageId, ClassId and EncodedPixels",
    _fits,
    WRITTEN,
)
