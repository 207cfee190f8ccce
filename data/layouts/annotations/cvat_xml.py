"""CVAT's export "CVAT for images 1.1": one XML file of shapes, brush masks and tags."""

from __future__ import annotations

import re
from xml.etree.ElementTree import Element

import numpy as np

from towers.data.io import shapes
from towers.data.io.documents import parse_xml
from towers.data.io.lists import whole_number
from towers.data.io.shapes import Shape, numbers_of
from towers.data.layouts.annotations.collecting import class_name, size_of
from towers.data.layouts.annotations.exports import Annotation, Export, export_layout
from towers.data.layouts.columns import verdict_headed
from towers.data.layouts.folders import flag_of, split_named
from towers.errors import UserError

_OUTLINES = {"polyline": "linestrip", "points": "points"}


def parse(text: str) -> Export:
    root = parse_xml(text)
    classes = [label.findtext("name", "").strip() for label in root.findall("meta//labels/label")]
    annotations = [_annotation(image) for image in root.findall("image")]
    tags = {tag for annotation in annotations for tag in annotation.tags}
    return Export(annotations, [name for name in classes if name and name not in tags])


def _annotation(image: Element) -> Annotation:
    size = size_of(image.get("height"), image.get("width"))
    found = Annotation(image.get("name") or "/", size, split=split_named(image.get("subset", "")))
    for element in sorted(image, key=lambda one: whole_number(one.get("z_order", "")) or 0):
        with found.reading(f"<{element.tag:.20}>"):
            name = class_name(element.get("label", ""))
            if element.tag == "tag":
                found.tags.append(name)
                if verdict_headed(name) is not None and any(
                    flag_of(one.text or "") == 0 for one in element
                ):
                    raise UserError(f"an attribute may deny the tag {name}. Remove one of them.")
            else:
                found.shapes.append(_shape(element, name))
    return found


def _shape(element: Element, name: str) -> Shape:
    def pairs(*keys: str) -> np.ndarray:
        return numbers_of([element.get(key, "") for key in keys], 1, ", ".join(keys))

    degrees = numbers_of([element.get("rotation", 0), 0], 1, "its rotation")[0, 0]
    points = re.split("[,;]", element.get("points", ""))
    if element.tag == "box":
        return shapes.box_of(name, pairs("xtl", "ytl")[0], pairs("xbr", "ybr")[0], degrees)
    if element.tag == "ellipse":
        return shapes.ellipse_of(name, pairs("cx", "cy")[0], pairs("rx", "ry")[0], degrees)
    if element.tag == "polygon":
        return Shape(name, "polygon", numbers_of(points, 3, "its points"))
    if element.tag in _OUTLINES:
        return shapes.outline_of(name, _OUTLINES[element.tag], points)
    if element.tag == "mask":
        window = pairs("left", "top", "width", "height").clip(-1, 2**31).astype(np.int64)
        counts = [whole_number(count.strip()) for count in element.get("rle", "").split(",")]
        return Shape(name, "row_runs", np.append(window, shapes.run_lengths(counts)))
    raise UserError("this type of shape marks no area. Draw it as a polygon, or remove it.")


LAYOUT = export_layout("cvat_xml", "CVAT for images", "annotations.xml and images/", parse, ".xml")
