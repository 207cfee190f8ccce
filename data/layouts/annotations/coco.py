"""COCO's JSON, with polygons, run-length masks or boxes. Also as Roboflow and CVAT write it."""

from __future__ import annotations

from typing import Any

import numpy as np

from towers.data.io import shapes
from towers.data.io.documents import field, parse_json
from towers.data.io.shapes import Shape, numbers_of
from towers.data.layouts.annotations.collecting import class_name, size_of
from towers.data.layouts.annotations.exports import Annotation, Export, export_layout
from towers.errors import UserError


def parse(text: str) -> Export | None:
    document = parse_json(text)
    if not (isinstance(document, dict) and {"annotations", "categories"} <= set(document)):
        return None  # Captions, or test images whose labels are not public.
    categories = _by_id(document, "categories")
    names = {key: class_name(field(one, "name", str | int)) for key, one in categories.items()}
    images = {
        key: Annotation(
            field(one, "file_name", str) or "/", size_of(one.get("height"), one.get("width"))
        )
        for key, one in _by_id(document, "images").items()
    }
    orphans, used = [], set()
    for number, mark in enumerate(field(document, "annotations", list), 1):
        if (key := _id(mark, "image_id")) not in images:
            orphans.append(f"annotation {number}: no image has the id {key}. Export it again.")
            continue
        with images[key].reading(f"annotation {number}"):
            if (category := _id(mark, "category_id")) not in names:
                raise UserError(f"no category has the id {category}. Export it again.")
            images[key].shapes += _shapes(mark, names[category])
            used.add(category)
    # Roboflow declares its project as a category above the others.
    parents = {str(one.get("supercategory")) for one in categories.values()}
    classes = [name for key, name in names.items() if key in used or name not in parents]
    return Export(list(images.values()), classes, orphans)


def _id(table: Any, key: str) -> str:
    return str(field(table, key, int | float | str)).removesuffix(".0")


def _by_id(document: dict[str, Any], key: str) -> dict[str, dict[str, Any]]:
    tables = field(document, key, list)
    by_id = {_id(table, "id"): table for table in tables}
    if len(by_id) < len(tables):
        raise UserError(f"two of its {key} have the same id. Export it again.")
    return by_id


def _shapes(annotation: dict[str, Any], name: str) -> list[Shape]:
    outline = field(annotation, "segmentation", list | dict, [])
    if outline and isinstance(outline, dict):
        size = numbers_of(outline.get("size"), 1, "a mask's size")[0].tolist()
        return [Shape(name, "runs", np.append(size, shapes.run_lengths(outline.get("counts"))))]
    parts = outline if all(isinstance(part, list) for part in outline) else [outline]
    polygons = [numbers_of(part, 1, "a polygon") for part in parts if part]
    if polygons := [points for points in polygons if len(points) > 2]:
        return [Shape(name, "polygon", points) for points in polygons]
    corner, sides = numbers_of(annotation.get("bbox"), 2, "without a polygon, its bbox")[:2]
    degrees = field(
        field(annotation, "attributes", dict, {}), "rotation", int | float, 0
    )  # CVAT's.
    return [shapes.box_of(name, corner, corner + sides, degrees)]


LAYOUT = export_layout(
    "coco",
    "COCO",
    "images with annotations/instances_train.json, or train/_annotations.coco.json",
    parse,
)
