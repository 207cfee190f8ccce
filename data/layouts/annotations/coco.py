"""COCO's JSON, with polygons, run-length masks or boxes. Also as Roboflow and CVAT write it."""

from __future__ import annotations

import posixpath
from collections import defaultdict
from typing import Any

import numpy as np

from towers.data.io import shapes
from towers.data.io.documents import field, parse_json
from towers.data.io.files import Files
from towers.data.io.problems import BadFile, naming, some
from towers.data.io.shapes import Drawing, Shape, numbers_of
from towers.data.layouts.annotations import collecting as annotated
from towers.data.layouts.layout import WRITTEN, Layout
from towers.data.layouts.places import place_in
from towers.data.scan.listing import Entry, Listing
from towers.errors import UserError


def _fits(files: Files, kind: str) -> str:
    names = files.once(_documents)
    return f"images and their annotations are listed in {some(names, 3)}" * bool(names)


def _documents(files: Files) -> list[str]:
    names = [name for name in annotated.with_suffix(files, ".json") if files.chosen in (None, name)]
    names = [name for name in names if len(names) < 10 or not annotated.namesakes(files, name)]
    return [n for n in names if annotated.first_holding(files, [n], b'"images"', b'"file_name"')]


def _read(files: Files, listing: Listing) -> None:
    declared: list[str] = []
    first: dict[str, tuple[str, str | None]] = {}
    for name in files.once(_documents):
        with naming(name):
            document = parse_json(files.text(name))
            if not (isinstance(document, dict) and {"annotations", "categories"} <= set(document)):
                files.opened.discard(name)  # Captions, or test images whose labels are not public.
                continue
            entries, names = _entries(files, listing, name, document)
        declared += names
        for entry in entries:
            other, split = first.setdefault(entry.image, (name, _split(name)))
            if other != name and (None in (split, _split(name)) or split == _split(name)):
                raise UserError(
                    f"{other} and {name} both annotate {entry.image}. Keep one, or give that file "
                    "itself as --data_dir."
                )
        listing.entries += entries
    annotated.refuse_shares(listing)
    annotated.judge_blanks(files, listing)
    annotated.name_classes(listing, declared)


def _split(name: str) -> str | None:
    return annotated.split_of(f"{posixpath.splitext(name)[0]}/")


def _entries(
    files: Files, listing: Listing, name: str, document: dict[str, Any]
) -> tuple[list[Entry], list[str]]:
    """The file's samples, and the classes that it declares."""
    categories, images = (_by_id(document, key) for key in ("categories", "images"))
    names = {
        key: annotated.class_name(field(one, "name", str | int)) for key, one in categories.items()
    }
    drawn, failed, used = defaultdict[str, list[Shape]](list), set(), set()
    for number, annotation in enumerate(field(document, "annotations", list), 1):
        image = _id(annotation, "image_id")
        try:
            if image not in images:
                raise UserError(f"no image has the id {image}. Export it again.")
            if (category := _id(annotation, "category_id")) not in names:
                raise UserError(f"no category has the id {category}. Export it again.")
            drawn[image] += _shapes(annotation, names[category])
            used.add(category)
        except UserError as error:
            listing.problems.record(f"{name}, annotation {number}", BadFile(str(error)))
            failed.add(image)
    entries = []
    for key, one in images.items():
        with listing.problems.at(name):
            found = annotated.image_of(files, name, field(one, "file_name", str) or "/")
            drawing = Drawing(drawn[key], annotated.size_of(one.get("height"), one.get("width")))
            split = _split(name) or place_in(files, found).split or "train"
            entries += [Entry(found, split=split, where=name, drawing=drawing)] * (
                key not in failed
            )
    # Roboflow declares its project as a category above the others.
    parents = {str(one.get("supercategory")) for one in categories.values()}
    unused_parents = {key for key in names if key not in used and names[key] in parents}
    return entries, [names[key] for key in names if key not in unused_parents]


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
    corners = np.array([corner, corner + sides])
    degrees = field(field(annotation, "attributes", dict, {}), "rotation", int | float, 0)
    if not degrees:
        return [Shape(name, "box", corners, is_box=True)]
    turn = np.radians(numbers_of([degrees, 0], 1, "a rotation")[0, 0])  # CVAT's, clockwise.
    offsets = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) * sides / 2
    turned = offsets @ [[np.cos(turn), np.sin(turn)], [-np.sin(turn), np.cos(turn)]]
    return [Shape(name, "polygon", corners.mean(axis=0) + turned, is_box=True)]


LAYOUT = Layout(
    "coco",
    _read,
    annotated.KINDS,
    "COCO",
    "images with annotations/instances_train.json, or train/_annotations.coco.json",
    _fits,
    WRITTEN,
)
