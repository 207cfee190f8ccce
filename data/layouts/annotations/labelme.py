"""LabelMe's JSON file for each image, with any of its shapes."""

from __future__ import annotations

import base64
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from towers.data.io.documents import field, parse_json
from towers.data.io.files import Files
from towers.data.io.problems import BadFile, naming
from towers.data.io.shapes import OUTLINES, Drawing, Shape, numbers_of
from towers.data.layouts.annotations import collecting as annotated
from towers.data.layouts.annotations.finding import image_of, namesakes
from towers.data.layouts.formats import first_for
from towers.data.layouts.layout import WRITTEN, Layout
from towers.data.scan.listing import Listing
from towers.errors import UserError

_LEAST_POINTS = OUTLINES | {"mask": 2}
_BOXES = ("rectangle", "oriented_rectangle", "rotation")


@dataclass(frozen=True)
class _Images:
    """An annotation may carry its image, which then goes by the annotation's name."""

    files: Files

    def read(self, name: str) -> bytes:
        if not name.lower().endswith(".json"):
            return self.files.read(name)
        return _decoded(field(parse_json(self.files.text(name)), "imageData", str))


def _fits(files: Files, kind: str) -> str:
    name = "" if files.chosen else first_for(files, "labelme", files.with_suffix(".json"))
    return f"{name} holds the shapes of an image" if name else ""


def _read(files: Files, listing: Listing) -> None:
    names = annotated.files_for_images(files, ".json", "labelme")
    flags: dict[str, list[str]] = {}
    failed = annotated.read_each(files, listing, names, partial(_annotation, files, flags))
    if any(entry.image == entry.where for entry in listing.entries):
        listing.store = _Images(files)
    annotated.label_by_tags(files, listing, {e.image: flags[e.where] for e in listing.entries})
    annotated.add_unannotated(files, listing, failed, {})
    annotated.refuse_shares(listing)
    annotated.judge_blanks(files, listing)
    annotated.name_classes(listing, listing.classes.names)


def _annotation(files: Files, flags: dict[str, list[str]], name: str) -> tuple[str, Drawing]:
    document, shapes = parse_json(files.text(name)), []
    ticks = field(document, "flags", dict | list, {})
    flags[name] = [str(flag) for flag in ticks if isinstance(ticks, list) or ticks[flag]]
    for number, shape in enumerate(field(document, "shapes", list), 1):
        with naming(f"shape {number}"):
            shapes.append(_shape(shape))
    size = annotated.size_of(document.get("imageHeight"), document.get("imageWidth"))
    # Files are renamed in pairs, which leaves the path inside them behind.
    written = "" if len(namesakes(files, name)) == 1 else field(document, "imagePath", str, "")
    try:
        return image_of(files, name, written), Drawing(shapes, size)
    except BadFile:
        if not document.get("imageData"):
            raise
    return name, Drawing(shapes, size)


def _shape(shape: Any) -> Shape:
    name = annotated.class_name(field(shape, "label", str | int))
    form = field(shape, "shape_type", str, "polygon").strip().lower()
    if form not in _LEAST_POINTS:
        raise UserError(f"the type {form!r:.30} is unknown. Known: {', '.join(_LEAST_POINTS)}.")
    points = numbers_of(shape.get("points"), _LEAST_POINTS[form], f"the points of a {form}")
    if form == "mask":
        return Shape(
            name, "pasted", np.array([*map(int, points[0]), *_decoded(field(shape, "mask", str))])
        )
    return Shape(name, f"outlined {form}", points, form in _BOXES)


def _decoded(text: str) -> bytes:
    try:
        return base64.b64decode(text)
    except ValueError:
        raise UserError("a picture inside it is damaged. Save it again.") from None


LAYOUT = Layout("labelme", _read, annotated.KINDS, "LabelMe", "a.jpg with a.json", _fits, WRITTEN)
