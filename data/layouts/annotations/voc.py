"""Pascal VOC's XML file for each image, with boxes. labelImg writes the same."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from xml.etree.ElementTree import Element

from towers.data.io.documents import parse_xml
from towers.data.io.files import Files
from towers.data.io.problems import naming
from towers.data.io.shapes import Drawing, Shape, numbers_of
from towers.data.layouts.annotations import collecting as annotated
from towers.data.layouts.layout import WRITTEN, Layout
from towers.data.layouts.paired import listed_splits
from towers.data.layouts.pairing import pair_masks
from towers.data.scan.listing import Listing
from towers.errors import UserError


def _fits(files: Files, kind: str) -> str:
    if files.chosen or (pair_masks(files).apart and not files.reading.layout):
        return ""  # A Pascal VOC folder may have masks too, and those say more.
    names = annotated.with_suffix(files, ".xml")
    name = annotated.first_holding(files, names, b"<annotation", b"<bndbox")
    return f"{name} holds the boxes of an image" if name else ""


def _read(files: Files, listing: Listing) -> None:
    names = annotated.files_for_images(files, ".xml", b"<object")
    failed = annotated.read_each(files, listing, names, partial(_annotation, files))
    annotated.add_unannotated(files, listing, failed)
    if splits := listed_splits(files, [e.image for e in listing.entries], listing.problems):
        kept = [entry for entry in listing.entries if entry.image in splits]
        listing.entries = [replace(entry, split=splits[entry.image]) for entry in kept]
    annotated.refuse_shares(listing)
    annotated.judge_blanks(files, listing)
    annotated.name_classes(listing, listing.classes.names)


def _annotation(files: Files, name: str) -> tuple[str, Drawing]:
    root, shapes = parse_xml(files.text(name)), []
    if root.tag != "annotation":
        raise UserError(f"it holds <{root.tag:.30}>, not Pascal VOC's <annotation>. Remove it.")
    for number, element in enumerate(root.findall("object"), 1):
        with naming(f"object {number}"):
            shapes.append(_shape(element))
    # The name inside is often that of a file before it was renamed.
    written = "" if annotated.namesakes(files, name) else root.findtext("filename", "").strip()
    size = annotated.size_of(root.findtext("size/height"), root.findtext("size/width"))
    return annotated.image_of(files, name, written), Drawing(shapes, size)


def _shape(element: Element) -> Shape:
    if not (name := element.findtext("name", "").strip()):
        raise UserError("it has no <name>. Give it its class.")
    sides = [element.findtext(f"bndbox/{side}", "") for side in ("xmin", "ymin", "xmax", "ymax")]
    corners = numbers_of([side.replace(",", ".") for side in sides], 2, "its <bndbox>")
    corners.sort(axis=0)
    corners[0] -= 1  # Pixels count from 1, and both ends belong to the box.
    return Shape(name, "box", corners, is_box=True)


LAYOUT = Layout(
    "voc",
    _read,
    annotated.KINDS,
    "Pascal VOC boxes",
    "JPEGImages/a.jpg with Annotations/a.xml, or both in one folder",
    _fits,
    WRITTEN,
)
