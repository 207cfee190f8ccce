"""Reads one sample's files, and finds out all that they can tell on their own."""

from __future__ import annotations

import hashlib
import zlib
from dataclasses import dataclass, replace
from typing import Any

import cv2
import numpy as np

from towers.data.io.images import decode_first_picture, inspect_image
from towers.data.io.masks import align, decode_class_mask, decode_defect_mask
from towers.data.io.problems import BadFile, naming
from towers.data.io.storage import Unreachable
from towers.data.scan.defect_values import Codes, survey_codes
from towers.data.scan.drawings import Drawn, settled, way_up
from towers.data.scan.likeness import detail_of, grey_of
from towers.data.scan.listing import Entry, Listing
from towers.data.scan.looks import Look, has_many_shades, look_of
from towers.data.scan.stored import Checked
from towers.errors import UserError

_MOST_KINDS = 32  # A mask with more values gets a closer look.


@dataclass(frozen=True, slots=True)
class Surveyed:
    sample: Checked
    detail: bytes
    look: Look
    masks: tuple[Any, ...] = ()  # For each, its Codes, or its counts and whether it is a JPEG.
    is_marked: bool = False
    is_resized: bool = False
    way_up: Drawn | None = None


def inspect(listing: Listing, stored_white: bool, entry: Entry) -> Surveyed:
    try:
        return _survey(listing, stored_white, entry)
    except Unreachable:
        raise
    except UserError as error:
        raise BadFile(str(error)) from None


def upright(entry: Entry) -> Entry:
    """With its shapes on the image as viewers show it."""
    assert entry.drawing and entry.drawing.size
    return replace(entry, drawing=replace(entry.drawing, size=entry.drawing.size[::-1]))


def _survey(listing: Listing, stored_white: bool, entry: Entry) -> Surveyed:
    image = listing.store.read(entry.image)
    with naming(entry.image):
        header, known, pixels = inspect_image(image, stored_white)
    known = replace(known, has_mask=True) if entry.masks or entry.drawing else known
    turn = way_up(entry.drawing, header) if entry.drawing and listing.is_reviewed else None
    entry = upright(entry) if turn is Drawn.UPRIGHT else entry
    key, grey = hashlib.sha256(image).hexdigest()[:16], grey_of(pixels)
    sample = Checked(entry, key, header.channels, header.orientation, known)
    found = Surveyed(sample, detail_of(grey).tobytes(), look_of(grey), way_up=turn)
    if entry.drawing:
        with naming(entry.image):
            return _with_drawing(listing, found)
    for name in entry.masks:
        data = listing.store.read(name)
        with naming(name):
            mask, survey = _surveyed_mask(listing, data)
            is_marked = bool(align(mask, header.shape, header.orientation).any())
        found = replace(
            found,
            sample=replace(found.sample, key=f"{found.sample.key}:{zlib.crc32(data):08x}"),
            masks=(*found.masks, survey),
            is_marked=found.is_marked or is_marked,
            is_resized=found.is_resized or mask.shape not in (header.shape, header.stored_shape),
        )
    return found


def _surveyed_mask(listing: Listing, data: bytes) -> tuple[np.ndarray, Any]:
    survey: Any
    if listing.kind == "defect":
        mask = decode_defect_mask(data)
        survey = survey_codes(data, mask, listing.classes)
        is_suspect = survey.areas is None or len(survey.areas) > _MOST_KINDS
    else:
        mask = decode_class_mask(data, listing.classes.palette)
        survey = _counts(mask), data.startswith(b"\xff\xd8")
        is_suspect = int(np.count_nonzero(survey[0])) > max(_MOST_KINDS, len(listing.classes.names))
    if is_suspect and listing.is_reviewed and has_many_shades(decode_first_picture(data)):
        raise UserError("it is named like a mask, but looks like a photo. Rename or remove it.")
    return mask, survey


def _with_drawing(listing: Listing, found: Surveyed) -> Surveyed:
    """A drawing is surveyed as the mask of class indices that it gives."""
    sample, values = found.sample, dict(listing.classes.drawn)
    drawing, size = sample.entry.drawing, sample.known.size
    assert drawing and size
    if drawing.size and drawing.size != size:  # Refuses another shape before memory is spent on it.
        align(np.broadcast_to(np.uint8(0), drawing.size), size, sample.orientation)
        if drawing.size[0] * drawing.size[1] > 100 * size[0] * size[1]:
            raise UserError("it was annotated at over ten times its size. Export it again.")
    if listing.is_reviewed:
        drawing, mask = settled(drawing, drawing.size or size, values, listing.kind)
    else:
        mask = drawing.mask(drawing.size or size, values)
    mask = align(mask, size, sample.orientation)
    counts = _counts(mask)
    areas = {int(value) + 1: int(counts[value + 1]) for value in np.flatnonzero(counts[1:])}
    key = f"{sample.key}:{zlib.crc32(np.ascontiguousarray(mask).data):08x}"
    return replace(
        found,
        sample=replace(sample, entry=replace(sample.entry, drawing=drawing), key=key),
        masks=(Codes(areas) if listing.kind == "defect" else (counts, False),),
        is_marked=bool(areas),
        is_resized=sorted(drawing.size or size) != sorted(size),
    )


def _counts(mask: np.ndarray) -> np.ndarray:
    return cv2.calcHist([mask], [0], None, [256], [0, 256]).ravel().astype(np.int64)
