"""What the layouts of annotation tools share: finding images, and turning shapes into classes."""

from __future__ import annotations

import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any
from urllib.parse import unquote

import numpy as np

from towers.data.io.files import Files
from towers.data.io.images import is_image
from towers.data.io.lists import whole_number
from towers.data.io.problems import BadFile, some
from towers.data.io.shapes import Drawing, Size
from towers.data.layouts.folders import (
    folder_of,
    loose_split,
    place_of,
    stem_of,
    verdict_named,
    words,
)
from towers.data.layouts.pairing import pair_masks
from towers.data.layouts.places import place_in
from towers.data.scan.classes import Classes, is_background
from towers.data.scan.listing import Entry, Listing
from towers.data.source import IGNORE_INDEX, NO_LABEL
from towers.errors import UserError

KINDS = ("defect", "segmentation")

_MOST_CLASSES = 253
_MOST_SNIFFED = 50


def with_suffix(files: Files, *suffixes: str) -> list[str]:
    return [name for name in files.names if name.lower().endswith(suffixes)]


def first_holding(files: Files, names: Sequence[str], *marks: bytes) -> str:
    """The first of a few files that holds all marks. It need not be whole, or in UTF-8."""
    for name in names[:: len(names) // _MOST_SNIFFED + 1]:
        with suppress(BadFile):
            data = files.read(name).replace(b"\0", b"")
            if all(mark in data for mark in marks):
                return name
    return ""


def files_for_images(files: Files, suffix: str, mark: bytes) -> list[str]:
    """Those called like an image, even if they are damaged, and the others that hold the mark."""
    names = with_suffix(files, suffix)
    own = [name for name in names if namesakes(files, name) or first_holding(files, [name], mark)]
    files.opened -= set(names) - set(own)
    return own


def split_of(name: str) -> str | None:
    """What a path hints at on its own. It matches annotations with images."""
    return place_of(name).split or loose_split(posixpath.dirname(name))


def namesakes(files: Files, name: str) -> list[str]:
    return files.once(_images_by_stem).get(stem_of(name.replace("\\", "/")), [])


def _images_by_stem(files: Files) -> dict[str, list[str]]:
    """By "a" and by "/train/a" alike."""
    images = defaultdict(list)
    for name in filter(is_image, files.names):
        images[stem_of(name)].append(name)
        images["/" + posixpath.splitext(name)[0].lower()].append(name)
    return images


def _in_the_usual_places(files: Files, annotation: str, path: str) -> list[str]:
    """Spares comparing all namesakes, of which a folder for each part can give thousands."""
    own = f"/{annotation.lower()}"
    places = [own, "/images/".join(own.rsplit("/labels/", 1))]
    if path:
        places = [posixpath.join(posixpath.dirname(own), path), *[f"/{path}"] * ("/" in path)]
    found = (files.once(_images_by_stem).get(posixpath.splitext(place)[0]) for place in places)
    return next(filter(None, found), [])


def class_name(written: Any) -> str:
    if not (name := unicodedata.normalize("NFC", str(written)).strip()):
        raise UserError("a class has no name. Give it one.")
    return name


def image_of(files: Files, annotation: str, written: str = "") -> str:
    """The image that an annotation file names or, failing a name, that is called like it."""
    if "%" in written and not namesakes(files, written):  # Label Studio writes URLs.
        written = unquote(written)
    folder = posixpath.dirname(annotation)
    path = unicodedata.normalize("NFC", written).replace("\\", "/").lower()
    found = _in_the_usual_places(files, annotation, path) or namesakes(files, path or annotation)
    exact = [name for name in found if posixpath.basename(path) == name.lower().split("/")[-1]]
    photos = (
        [name for name in exact or found if name in pair_masks(files).masks_of] or exact or found
    )
    own = set(words(re.sub(r"(?<=\D)(?=\d)", " ", annotation if written else folder)))
    split = split_of(f"{posixpath.splitext(annotation)[0]}/" if written else annotation)
    likeness = {
        name: (
            name.lower() == posixpath.normpath(posixpath.join(folder.lower(), path or "/")),
            len(posixpath.commonprefix([f"/{name.lower()}"[::-1], f"/{path}"[::-1]]).split("/")),
            posixpath.dirname(name) == folder,
            split_of(name) == split,
            folder_of(name) == folder_of(annotation),
            len(own & set(words(posixpath.dirname(name)))),
        )
        for name in photos
        # Where splits have folders, a missing image is never taken from another's.
        if len(photos) == 1 or split_of(name) in (None, split) or split is None
        if split_of(annotation) in (None, split_of(name)) or split_of(name) is None
    }
    best = max(likeness.values(), default=None)
    images = [name for name in likeness if likeness[name] == best]
    if not images:
        what = written or f"an image called {stem_of(annotation)}"
        raise BadFile(f"{what} does not exist in the data's folder. Add it there.")
    if len(images) > 1:
        raise UserError(f"its image could be {some(images)}. Put it beside its image.")
    return images[0]


def size_of(height: Any, width: Any) -> Size | None:
    """Some tools write 0 or nothing."""
    rows, columns = (whole_number(str(side).strip()) or 0 for side in (height, width))
    return (rows, columns) if min(rows, columns) > 0 else None


def read_each(
    files: Files, listing: Listing, names: Iterable[str], read: Callable[[str], tuple[str, Drawing]]
) -> set[str]:
    """Lists the image of each file that annotates one. Returns the stems of those that fail."""
    failed = set()
    by_image: dict[str, str] = {}
    for name in names:
        try:
            image, drawing = read(name)
        except UserError as error:
            listing.problems.record(name, BadFile(str(error)))
            failed.add(stem_of(name))
            continue
        if by_image.setdefault(image, name) != name:
            listing.problems.add(name, f"{by_image[image]} annotates {image} already. Keep one.")
        split = place_in(files, image).split or place_in(files, name).split or "train"
        listing.entries.append(Entry(image, split=split, where=name, drawing=drawing))
    return failed


def add_unannotated(files: Files, listing: Listing, failed: Collection[str]) -> None:
    """These tools write no file for an image on which nothing was drawn."""
    listed, splits = {e.image for e in listing.entries}, {e.split for e in listing.entries}
    for image in pair_masks(files).masks_of:
        split = place_in(files, image).split or "train"
        # A split without any annotation has not been labelled.
        if image not in listed and stem_of(image) not in failed and split in splits:
            listing.entries.append(Entry(image, split=split, drawing=Drawing(())))


def judge_blanks(files: Files, listing: Listing) -> None:
    """An image without a shape is good, unless its label or its folder says otherwise."""
    # A folder such as defects/ that holds every image is only the data's name.
    is_sorted = any(place_in(files, image).verdict != 1 for image in pair_masks(files).masks_of)
    entries, good, unmasked = [], [], []
    for entry in listing.entries:
        place, is_blank = place_in(files, entry.image), not (entry.drawing and entry.drawing.shapes)
        by_folder = is_blank and entry.label == NO_LABEL
        if by_folder and place.clash:
            listing.problems.add(entry.image, place.clash)
        elif (is_blank and entry.label == 1) or (by_folder and is_sorted and place.verdict == 1):
            unmasked.append(entry.image)
            entries += [replace(entry, label=1, drawing=None)] * (listing.kind == "defect")
        else:
            good += [entry.image] * (not entry.where)
            entries.append(entry if listing.kind == "defect" else replace(entry, label=NO_LABEL))
    listing.entries = entries
    if good:
        listing.notes.append(
            f"{len(good)} images have no annotation file, and count as good: {some(good, 3)}."
        )
    if unmasked:
        fate = "count as defective" if listing.kind == "defect" else "are left out"
        listing.notes.append(
            f"{len(unmasked)} images have no shape, though their folder or flag names a defect. "
            f"They {fate}: {some(unmasked, 3)}."
        )


def refuse_shares(listing: Listing) -> None:
    """For formats that count pixels. Shares of the image would each mark its corner pixel."""
    drawn = [(e, shape) for e in listing.entries if e.drawing for shape in e.drawing.shapes]
    points = [(entry, shape.numbers) for entry, shape in drawn if shape.is_in_pixels]
    tiny = [entry.where for entry, xy in points if np.abs(xy).max() < 2 and (xy % 1).any()]
    if 2 * len(tiny) > len(points):
        raise UserError(
            f"{some(dict.fromkeys(tiny), 3)}: the coordinates look like shares of the image, from "
            "0 to 1, but this format counts pixels. Multiply them by the width and height."
        )


def name_classes(listing: Listing, declared: Sequence[str] = ()) -> None:
    """The background, then the declared classes in their order, then the others by name."""
    shapes = [shape for e in listing.entries if e.drawing for shape in e.drawing.shapes]
    used = {shape.name for shape in shapes}
    every = list(dict.fromkeys([*declared, *sorted(used)]))
    drawn = {name: IGNORE_INDEX for name in every if name == "__ignore__"}
    for name in every:
        is_good = is_background(name) or verdict_named(name) == 0
        if is_good if listing.kind == "defect" else words(name) == ["background"]:
            drawn[name] = 0
    if blank := [repr(name) for name in drawn if name in used and not drawn[name]]:
        listing.notes.append(f"Shapes of the class {some(blank)} count as background.")
    names = [name for name in every if name not in drawn]
    if len(names) > _MOST_CLASSES or listing.kind == "defect":
        names = [name for name in names if name in used]
    if not names and listing.kind == "segmentation" and not listing.classes.expected:
        listing.problems.raise_if_any()
        raise UserError("The annotations hold no shape, so there is no class. Export them again.")
    if len(names) > _MOST_CLASSES:
        raise UserError(f"The annotations use over {_MOST_CLASSES} classes. Merge some of them.")
    if boxes := sum(shape.is_box for shape in shapes):
        listing.notes.append(
            f"{boxes} of {len(shapes)} shapes are boxes. Their masks are the filled boxes, and so "
            "larger than what they mark."
        )
    drawn |= {name: index for index, name in enumerate(names, 1)}
    known = Classes(("background", *names), file="the annotations", ignores=True, drawn=drawn)
    listing.classes = replace(known, expected=listing.classes.expected)
