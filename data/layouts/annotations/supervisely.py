"""Supervisely's project of images: img/a.jpg with ann/a.jpg.json, in a folder for each data set."""

from __future__ import annotations

import base64
import zlib
from typing import Any

import numpy as np

from towers.data.io import shapes
from towers.data.io.documents import field, parse_json
from towers.data.io.shapes import Shape, numbers_of
from towers.data.layouts.annotations.collecting import class_name, size_of, tag_of
from towers.data.layouts.annotations.exports import Annotation, Export, export_layout
from towers.data.layouts.folders import split_named
from towers.errors import UserError

_MOST_BITMAP_BYTES = 1 << 24
_OUTLINES = {"line": "linestrip", "point": "point"}


def parse(text: str) -> Export:
    document = parse_json(text)
    size = field(document, "size", dict)
    found = Annotation("", size_of(size.get("height"), size.get("width")))
    for tag in field(document, "tags", list, []):
        name = class_name(tag if isinstance(tag, str) else field(tag, "name", str))
        value = None if isinstance(tag, str) else tag.get("value")
        name = name if value in (None, "") else tag_of(name, str(value))
        found.split = split_named(name) or found.split
        found.tags += [name] if name and not split_named(name) else []
    for number, drawn in enumerate(field(document, "objects", list), 1):
        with found.reading(f"object {number}"):
            found.shapes.append(_shape(drawn, class_name(field(drawn, "classTitle", str))))
    return Export([found])


def _shape(drawn: dict[str, Any], name: str) -> Shape:
    if bitmap := field(drawn, "bitmap", dict, {}):
        corner = numbers_of(bitmap.get("origin"), 1, "its origin")[0]
        return Shape(
            name, "pasted", np.array([*map(int, corner), *_png(field(bitmap, "data", str))])
        )
    form, points = drawn.get("geometryType"), field(drawn, "points", dict, {})
    outer = points.get("exterior")
    if form == "rectangle":
        corners = np.sort(numbers_of(outer, 2, "its corners")[:2], axis=0)
        return shapes.box_of(name, corners[0], corners[1] + 1)  # Both ends belong to it.
    if form in ("line", "point"):
        return shapes.outline_of(name, _OUTLINES[form], outer)
    if form != "polygon":
        raise UserError(f"the type {form!r:.30} is not read. Convert it to a polygon or a mask.")
    rings = [
        numbers_of(ring, 3, "its points") for ring in (outer, *field(points, "interior", list, []))
    ]
    numbered = [np.column_stack([ring, np.full(len(ring), n)]) for n, ring in enumerate(rings)]
    return Shape(name, "rings", np.concatenate(numbered))


def _png(text: str) -> bytes:
    try:
        packed = base64.b64decode(text)
        if packed.startswith(b"\x89PNG"):
            return packed
        return zlib.decompressobj().decompress(packed, _MOST_BITMAP_BYTES)
    except (ValueError, zlib.error):
        raise UserError("its bitmap is damaged. Export it again.") from None


LAYOUT = export_layout(
    "supervisely", "Supervisely", "img/a.jpg with ann/a.jpg.json", parse, file_an_image=True
)
