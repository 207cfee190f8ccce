"""How runs of format versions 1 and 2 read and split their data. No newer run comes here.

Those runs store no split, so their samples must come out as they did then. `old_step` gives, for
each step of reading that has changed since, the step as it was. Do not improve any of them.
"""

from __future__ import annotations

import codecs
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from towers.data import layouts
from towers.data.io import images, text
from towers.data.io.files import Files
from towers.data.io.options import Reading
from towers.data.layouts import (
    class_folders,
    columns,
    folders,
    listed,
    packed,
    paired,
    pairing,
    places,
    run_lists,
    verdicts,
)
from towers.data.scan import class_lists, defect_values, labelling, mask_doubts
from towers.data.scan.classes import Classes
from towers.data.source import Known
from towers.data.splits import balancing
from towers.errors import UserError

_LAYOUTS = (
    *("tfrecords", "lists", "csv", "idx", "mvtec", "good_defect", "class_folders"),
    *("mask_folders", "masks_beside", "npz"),
)


def old_reading(reading: Reading) -> Reading:
    return replace(reading, rule=old_step, kinds=())


def old_step(step: Callable[..., Any]) -> Callable[..., Any]:
    return _STEPS.get(step, step)


def decode_image(data: bytes) -> np.ndarray:
    """The first page, by its top 8 bits. Floats are taken to go up to 1, or else to 255."""
    pixels = images.decode_first_picture(data)
    if pixels.dtype == np.uint8:
        return pixels
    if pixels.dtype.kind != "f":
        return (pixels.clip(0, None) >> 8).clip(0, 255).astype(np.uint8)
    scale = 255 if np.nanmax(pixels) <= 1 else 1
    return np.nan_to_num(pixels * scale).clip(0, 255).round().astype(np.uint8)


def decode_new_image(data: bytes) -> np.ndarray:
    """For prediction. A file of several pages, or one that would come out blank, is an error."""
    stored, pixels = images.decode_pixels(data), decode_image(data)
    if np.ptp(pixels) <= 1 and stored.dtype != np.uint8 and stored.min() != stored.max():
        raise UserError(
            f"the image is {stored.dtype}, and this run reads 8 bits, which leave nothing of it. "
            "Train a new run on such files."
        )
    return pixels


def _as_stored(array: np.ndarray) -> np.ndarray:
    if array.dtype == np.uint16 and array.max() > 255:
        return (array >> 8).astype(np.uint8)
    if array.dtype.kind not in "buif" or not 0 <= array.min() <= array.max() <= 255:
        raise UserError("pixels must lie in 0 to 255, or 0 to 1, as those of the run did.")
    return np.rint(array * np.float32(255 if array.max() <= 1 else 1)).astype(np.uint8)


def _inspect_image(data: bytes) -> tuple[images.Header, Known]:
    """Damage that a decoder passes over keeps its file in the data, and so in the split."""
    with images.opened(data) as (image, header):
        if header.format == "PNG":
            image.verify()
        else:
            image.draft("L", (1, 1))
            image.load()
    return header, Known(header.shape, "uint8")


def _detect(files: Files, kind: str) -> list[layouts.Fit]:
    """The first that fits. Data that none fits is new to the run, and is read as any is."""
    known = [layouts.layout_named(name) for name in _LAYOUTS]
    if files.once(listed.lists_of_splits):
        known.remove(listed.SINGLE)
    for layout in [*known, class_folders.ONE_CLASS] if files.reading.classes else known:
        if kind in layout.kinds and (reason := layout.fits(files, kind)):
            return [(layout, reason)]
    return layouts.detect(files, kind)


def _decode_text(data: bytes, file: str, encoding: str | None) -> tuple[str, str]:
    encodings = ["utf-8", "gb2312", "cp1252"]
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encodings = ["utf-32"]
    elif data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encodings = ["utf-16"]
    elif 5 * data.count(0) > len(data):
        encodings = ["utf-16-le" if data[1::2].count(0) > data[::2].count(0) else "utf-16-be"]
    for taken in [encoding] if encoding else encodings:
        with suppress(UserError):
            return text.decode_text(data, file, taken)
    return text.decode_text(data, file, encoding)


_STEPS: dict[Callable[..., Any], Callable[..., Any]] = {
    layouts.detect: _detect,
    text.decode_text: _decode_text,
    images.inspect_image: _inspect_image,
    images.decode_pixels: decode_image,
    packed.as_stored: _as_stored,
    columns.headings: lambda: columns.PLAIN_HEADINGS,  # So is_ok is a label like any other.
    columns.has_no_value: lambda cell: False,  # So #N/A is a class.
    columns.gaps: lambda *_: [],  # A blank group is the image's own, and a blank split is train.
    columns.doubts: lambda *_: [],  # A 1 is defective under any heading.
    folders.loose_split: folders.split_within,
    places.settled: lambda _: {},  # So test_public/ is no split, and the innermost verdict holds.
    verdicts.means_good: lambda folder: False,  # So good_2024/ is a kind of defect.
    verdicts.sounds_good: lambda folder: False,
    paired.lists_of_names: paired.named_lists,  # So trainval.txt gives no split.
    listed.with_paired_masks: lambda files, entries: entries,
    run_lists.holds_runs: lambda *_: False,  # So ClassId is a label.
    class_folders.are_images_and_masks: lambda folders: False,
    class_lists.pixel_value_files: lambda files: (),
    Classes.refuse_title: lambda *_: None,
    pairing.usual_names: lambda files: {},
    pairing.looser_keys: lambda mask: (),
    defect_values.interpret_codes: lambda *_: defect_values.DefectValues(),  # 255 is a defect.
    mask_doubts.doubt_masks: lambda *_: [],
    labelling.can_be_parts: lambda *_: True,
    balancing.balanced: lambda source, held, *_: held,  # So a split may lack a class.
}
