"""The VGG Image Annotator's JSON, of versions 1 and 2: exported annotations, or a saved project."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from towers.data.io import shapes
from towers.data.io.documents import field, parse_json
from towers.data.io.shapes import Shape, numbers_of
from towers.data.layouts.annotations.collecting import class_name, tag_of
from towers.data.layouts.annotations.exports import Annotation, Export, export_layout
from towers.errors import UserError

# Users name the attributes. One of these gives a region's class, or else the first that is filled.
_CLASS_ATTRIBUTES = ("class", "label", "type", "category", "defect", "name")


def parse(text: str) -> Export:
    document = parse_json(text)
    images = document.get("_via_img_metadata", document) if isinstance(document, dict) else document
    return Export([_annotation(image) for image in _members(images)])


def _members(collection: Any) -> list[Any]:
    """Version 1 writes a table by number where version 2 writes a list."""
    if not isinstance(collection, dict | list):
        raise UserError("it holds no list of images or regions. Export it again.")
    return list(collection.values() if isinstance(collection, dict) else collection)


def _annotation(image: Any) -> Annotation:
    found = Annotation(field(image, "filename", str) or "/")
    with found.reading("its attributes"):
        answers = _answers(field(image, "file_attributes", dict, {}))
        found.tags += [tag for key, answer in answers if (tag := tag_of(key, answer))]
    for number, region in enumerate(_members(field(image, "regions", dict | list)), 1):
        with found.reading(f"region {number}"):
            answers = _answers(field(region, "region_attributes", dict, {}))
            named = (
                a for wanted in _CLASS_ATTRIBUTES for key, a in answers if key.lower() == wanted
            )
            name = next(named, answers[0][1] if answers else "region")
            found.shapes.append(_shape(field(region, "shape_attributes", dict), class_name(name)))
    return found


def _answers(attributes: dict[str, Any]) -> list[tuple[str, str]]:
    """Each attribute with its text, or with each of its ticked boxes."""
    return [
        (key, str(answer))
        for key, value in attributes.items()
        for answer in ([k for k in value if value[k]] if isinstance(value, dict) else [value])
        if answer is not None and str(answer).strip()
    ]


def _shape(shape: dict[str, Any], name: str) -> Shape:
    def pair(*keys: str) -> np.ndarray:
        return numbers_of([shape.get(key) for key in keys], 1, " and ".join(keys))[0]

    form = shape.get("name")
    if form == "rect":
        return shapes.box_of(name, pair("x", "y"), pair("x", "y") + pair("width", "height"))
    if form in ("circle", "ellipse"):
        radii = pair("r", "r") if form == "circle" else pair("rx", "ry")
        turn = numbers_of([shape.get("theta", 0), 0], 1, "its theta")[0, 0]
        return shapes.ellipse_of(name, pair("cx", "cy"), radii, math.degrees(turn))
    if form == "point":
        return shapes.outline_of(name, "point", pair("cx", "cy"))
    if form not in ("polygon", "polyline"):
        raise UserError(f"the type {form!r:.30} is unknown. Draw it as a polygon.")
    across, down = (field(shape, f"all_points_{axis}", list) for axis in "xy")
    points = list(zip(across, down, strict=True)) if len(across) == len(down) else []
    if form == "polyline":
        return shapes.outline_of(name, "linestrip", points)
    return Shape(name, "polygon", numbers_of(points, 3, "its points"))


LAYOUT = export_layout("via", "VIA", "images with via_region_data.json", parse)
