"""Hugging Face's metadata.jsonl: a line for each image, with columns or with boxes."""

from __future__ import annotations

from typing import Any

from towers.data.io import shapes
from towers.data.io.documents import field, parse_json
from towers.data.io.lists import Row
from towers.data.io.problems import naming
from towers.data.layouts.annotations.collecting import class_name
from towers.data.layouts.annotations.exports import Annotation, Export, export_layout
from towers.errors import UserError

_TELLING = 8  # So many boxes do not all look like two corners by chance.


def _records(text: str) -> dict[int, dict[str, Any]]:
    records: dict[int, Any] = {}
    for number, line in enumerate(text.split("\n"), 1):
        with naming(f"line {number}"):
            if line.strip() and not isinstance(records.setdefault(number, parse_json(line)), dict):
                raise UserError("it is no JSON object. Write one for each image.")
    return records


def rows_of(text: str, file: str) -> list[Row]:
    """As a list would have them, below a header."""
    with naming(file):
        records = _records(text)
    header = tuple(dict.fromkeys(key for record in records.values() for key in record))
    rows = (
        Row(file, n, tuple(_cell(one.get(key)) for key in header)) for n, one in records.items()
    )
    return [Row(file, 0, header), *rows]


def _cell(value: Any) -> str:
    if isinstance(value, list) and len(value) == 1:
        return _cell(value[0])
    return "" if value is None or isinstance(value, list | dict) else str(value).strip()


def parse(text: str) -> Export:
    annotations, ordered = [], []
    for number, record in _records(text).items():
        annotations.append(found := Annotation(field(record, "file_name", str) or "/"))
        with found.reading(f"line {number}"):
            for box, label in _boxes(field(record, "objects", dict | list)):
                corner, sides = shapes.numbers_of(box, 2, "a bbox")[:2]
                name = f"class_{label}" if isinstance(label, int) else class_name(label)
                found.shapes.append(shapes.box_of(name, corner, corner + sides))
                ordered.append((sides > corner).all())
    if len(ordered) >= _TELLING and all(ordered):
        doubt = "its boxes look like two corners, and not like left, top, width and height"
        return Export(annotations, doubt=doubt)
    return Export(annotations)


def _boxes(objects: dict[str, Any] | list[Any]) -> list[tuple[Any, Any]]:
    """Each box with its class, from a list of objects or from an object of lists."""
    if isinstance(objects, list):
        return [(field(one, "bbox", list), _classes(one, "object")) for one in objects]
    boxes = field(objects, "bbox", list, [] if not objects else ...)
    labels = _classes(objects, ["object"] * len(boxes))
    if not isinstance(labels, list) or len(labels) != len(boxes):
        raise UserError("it has not one category for each box. Export it again.")
    return list(zip(boxes, labels, strict=True))


def _classes(table: dict[str, Any], default: Any) -> Any:
    keys = ("categories", "category", "category_id", "labels", "label")
    return next((table[key] for key in keys if key in table), default)


LAYOUT = export_layout(
    "hf_objects", "Hugging Face boxes", "metadata.jsonl with file_name and objects", parse, ".jsonl"
)
