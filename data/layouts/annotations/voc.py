"""Pascal VOC's XML file for each image, with boxes. labelImg writes the same."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from xml.etree.ElementTree import Element

from towers.data.io.documents import parse_xml
from towers.data.io.files import Files
from towers.data.io.problems import BadFile, naming, some
from towers.data.io.shapes import Drawing, Shape, numbers_of
from towers.data.layouts.annotations import collecting as annotated
from towers.data.layouts.annotations.finding import image_of, namesakes
from towers.data.layouts.formats import first_for
from towers.data.layouts.layout import WRITTEN, Layout
from towers.data.layouts.name_lists import listed_splits
from towers.data.layouts.pairing import marks_anything, pair_masks
from towers.data.scan.listing import Listing
from towers.errors import UserError


def _fits(files: Files, kind: str) -> str:
    if files.chosen or (pair_masks(files).apart and not files.reading.layout):
        return ""  # A Pascal VOC folder may have masks too, and those say more.
    name = first_for(files, "voc", files.with_suffix(".xml"))
    return f"{name} holds the boxes of an image" if name else ""


def _read(files: Files, listing: Listing) -> None:
    names = annotated.files_for_images(files, ".xml", "voc")
    failed = annotated.read_each(files, listing, names, partial(_annotation, files))
    images = [image for image in pair_masks(files).masks_of if image not in failed]
    annotated.add_unannotated(files, listing, failed, listed_splits(files, images, listing))
    annotated.refuse_shares(listing)
    annotated.judge_blanks(files, listing)
    annotated.name_classes(listing, listing.classes.names)


def heed_boxes(files: Files, listing: Listing) -> None:
    """For layouts of masks. CVAT writes polygons into the masks, and boxes only into XML files."""
    if not (listing.is_reviewed and first_for(files, "voc", files.with_suffix(".xml"))):
        return
    boxes = replace(listing, entries=[], used=listing.set_aside)
    names = [n for n in annotated.files_for_images(files, ".xml", "voc") if n not in listing.used]
    failed = annotated.read_each(files, boxes, names, partial(_annotation, files))
    boxed = {
        entry.image: entry for entry in boxes.entries if entry.drawing and entry.drawing.shapes
    }
    entries, unmasked = [], []
    for entry in (entry for entry in listing.entries if entry.image not in failed):
        if entry.image not in boxed or marks_anything(files, entry.masks):
            entries.append(entry)
        elif listing.kind == "defect":
            unmasked.append(entry.image)
            listing.used.add(boxed[entry.image].where)
            entries.append(replace(entry, label=1, masks=()))
        else:
            what = f"it has boxes, but the mask of {entry.image} is empty. Draw them into it."
            listing.problems.record(boxed[entry.image].where, BadFile(what))
    listing.entries = entries
    listing.presumed -= {entry.image for entry in boxes.entries}
    if unmasked:
        listing.notes.append(
            f"{len(unmasked)} defective images have boxes, but no mask: {some(unmasked, 3)}."
        )


def _annotation(files: Files, name: str) -> tuple[str, Drawing]:
    root, shapes = parse_xml(files.text(name)), []
    if root.tag != "annotation":
        raise UserError(f"it holds <{root.tag:.30}>, not Pascal VOC's <annotation>. Remove it.")
    for number, element in enumerate(root.findall("object"), 1):
        with naming(f"object {number}"):
            shapes.append(_shape(element))
    # The name inside is often that of a file before it was renamed.
    written = "" if namesakes(files, name) else root.findtext("filename", "").strip()
    size = annotated.size_of(root.findtext("size/height"), root.findtext("size/width"))
    return image_of(files, name, written), Drawing(shapes, size)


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
