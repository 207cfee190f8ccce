"""Label Studio's export "JSON": a list of tasks, each with an image and its annotations."""

from __future__ import annotations

import math
from typing import Any
from urllib.parse import parse_qs

import numpy as np

from towers.data.io import shapes
from towers.data.io.documents import field, parse_json
from towers.data.io.images import MAX_PIXELS, is_image
from towers.data.io.shapes import Shape, Size, numbers_of
from towers.data.layouts.annotations.collecting import class_name, size_of, tag_of
from towers.data.layouts.annotations.exports import Annotation, Export, export_layout
from towers.errors import UserError

_NO_MARKS = ("rating", "number", "relation", "datetime")
_DAMAGED = "its brush mask is damaged. Export it again."


def parse(text: str) -> Export:
    tasks = parse_json(text)
    return Export([_task(task) for task in (tasks if isinstance(tasks, list) else [tasks])])


def _task(task: Any) -> Annotation:
    paths = (_path(url) for url in field(task, "data", dict).values() if isinstance(url, str))
    if not (image := next(filter(is_image, paths), "")):
        raise UserError(f"the task {task.get('id')} names no image. Export a project of images.")
    found = Annotation(image)
    with found.reading(f"task {task.get('id')}"):
        given = field(task, "annotations", list, task.get("completions") or [])
        given = [one for one in given if not field(one, "was_cancelled", bool, False)]
        given = [one for one in given if one.get("ground_truth")] or given
        answers = [_answer(image, field(one, "result", list)) for one in given]
        if not answers:
            raise UserError("it was skipped or has not been annotated. Annotate it.")
        if len({(*sorted(a.tags), "", *sorted({s.name for s in a.shapes})) for a in answers}) > 1:
            raise UserError("its annotations name different classes. Delete the wrong one.")
        found = answers[-1]
    return found


def _path(url: str) -> str:
    """Of an upload, a bucket's file or one at /data/local-files/?d=."""
    path, _, query = url.partition("?")
    return parse_qs(query.replace("+", "%2B")).get("d", [path])[0]


def _answer(image: str, results: list[Any]) -> Annotation:
    found, regions = Annotation(image), dict[Any, dict[str, Any]]()
    for number, result in enumerate(results):
        if field(result, "type", str) not in _NO_MARKS:
            size = size_of(result.get("original_height"), result.get("original_width"))
            found.size = size or found.size
            # A region's outline, class and choices may be several results with one id.
            region = regions.setdefault(str(result.get("id", number)), {})
            region |= field(result, "value", dict) | {"question": str(result.get("from_name"))}
    for region in regions.values():
        if region.keys() & {"x", "points", "rle"}:
            found.shapes.append(_shape(region, found.size))
        elif keys := region.keys() & {"choices", "taxonomy", "text"}:
            answers = field(region, min(keys), list)
            leaves = (one[-1] if one and isinstance(one, list) else one for one in answers)
            found.tags += filter(None, (tag_of(region["question"], str(one)) for one in leaves))
        else:
            raise UserError("it has a type of region that is not read. Draw it as a polygon.")
    return found


def _shape(region: dict[str, Any], size: Size | None) -> Shape:
    if size is None or math.prod(size) > MAX_PIXELS:
        raise UserError("its original_width or original_height is wrong. Export it again.")
    labels = (
        value[0]
        for key, value in region.items()
        if key.endswith("labels") and field(region, key, list)
    )
    name, percent = class_name(next(labels, "region")), np.array(size[::-1]) / 100

    def pair(*keys: str) -> np.ndarray:
        return numbers_of([region.get(key) for key in keys], 1, " and ".join(keys))[0] * percent

    if "rle" in region:
        lengths = brush_runs(region["rle"], math.prod(size))
        return Shape(name, "row_runs", np.append((0, 0, *size[::-1]), lengths))
    if "points" in region:
        return Shape(name, "polygon", numbers_of(region["points"], 3, "its points") * percent)
    corner, degrees = pair("x", "y"), region.get("rotation", 0)
    if "radiusX" in region:
        return shapes.ellipse_of(name, corner, pair("radiusX", "radiusY"), degrees)
    if "height" in region:
        return shapes.box_of(name, corner, corner + pair("width", "height"), degrees, around=corner)
    return shapes.outline_of(name, "point", corner)


def brush_runs(packed: Any, pixels: int) -> np.ndarray:
    """Runs of background and of paint in turn, from a packed RGBA layer.

    Its bits hold the count of values, their width, and four widths for the lengths of runs. Each
    run then tells whether one value repeats, which width its length has, that length, and values.
    """
    try:
        bits = "".join(f"{byte:08b}" for byte in bytes(list(packed)))
    except (TypeError, ValueError):
        raise UserError(_DAMAGED) from None
    position = 0

    def take(count: int) -> int:
        nonlocal position
        if (position := position + count) > len(bits):
            raise UserError(_DAMAGED)
        return int(bits[position - count : position], 2)

    total, width = take(32), take(5) + 1
    widths = [take(4) + 1 for _ in range(4)]
    lengths, done = [0], 0
    while done < total:
        repeats, length = take(1), take(widths[take(2)]) + 1
        for count in [length] if repeats else [1] * length:
            is_painted, alphas = take(width) > 127, (done + count) // 4 - done // 4
            done += count
            if alphas and is_painted != (len(lengths) % 2 == 0):
                lengths.append(0)
            lengths[-1] += alphas
    if done != 4 * pixels:
        raise UserError(_DAMAGED)
    return np.array(lengths, np.int64)


LAYOUT = export_layout("label_studio", "Label Studio", "images with the export JSON", parse)
