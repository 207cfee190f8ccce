"""Draws a sheet of samples, each beside a copy that shows its mask."""

from __future__ import annotations

import io
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import islice, zip_longest

import cv2
import numpy as np
from PIL import Image, ImageDraw

from towers.data.geometry.resizing import resize_classes, resize_defects, resize_image
from towers.data.io import storage
from towers.data.io.writing import write_whole
from towers.data.source import IGNORE_INDEX, Dataset, Sample, Source
from towers.errors import UserError

_SAMPLES, _COLUMNS = 24, 4
_SIDE, _CAPTION, _GAP = 200, 28, 8  # Pixels.
_IGNORED, _UNKNOWN = (128, 128, 128), (255, 32, 0)
_SOFTWARE, _MARK = 0x0131, "towers data --preview"  # An EXIF tag, by which a sheet is known.
_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG"}


def check_place(path: str) -> None:
    """A sheet replaces an earlier one, but no other file."""
    if os.path.splitext(path)[1].lower() not in _FORMATS:
        raise UserError(f"--preview takes a file that ends in .png or .jpg, not {path}.")
    if storage.exists(path) and (storage.is_folder(path) or not _is_a_sheet(path)):
        raise UserError(f"{path} exists, and is no earlier preview. Name another file.")


def write_preview(dataset: Dataset, path: str, prepared: Callable[[Source, int], Sample]) -> None:
    """`prepared` gives a sample as the model gets it."""
    tiles = [
        _tile(prepared(source, index), f"{split}: {what}", source.names[index])
        for split, what, source, index in islice(_varied(dataset), _SAMPLES)
    ]
    width, height = (max(sides) + _GAP for sides in zip(*(t.size for t in tiles), strict=True))
    rows = -(-len(tiles) // _COLUMNS)
    sheet = Image.new("RGB", (min(len(tiles), _COLUMNS) * width + _GAP, rows * height), "white")
    for number, tile in enumerate(tiles):
        sheet.paste(tile, (_GAP + number % _COLUMNS * width, number // _COLUMNS * height))
    file, exif = io.BytesIO(), Image.Exif()
    exif[_SOFTWARE] = _MARK
    sheet.save(file, _FORMATS[os.path.splitext(path)[1].lower()], exif=exif, quality=95)
    write_whole(path, file.getvalue())


def _is_a_sheet(path: str) -> bool:
    with storage.open_file(path) as file:
        start = file.read(4096)
    return not start or _MARK.encode() in start


def _varied(dataset: Dataset) -> Iterator[tuple[str, str, Source, int]]:
    """Classes, kinds and splits take turns."""
    pools = defaultdict(list)
    for split, source in dataset.splits.items():
        for index in np.random.default_rng(0).permutation(len(source)).tolist():
            known, label = source.known(index), int(source.labels[index])
            shown = [label] if label >= 0 else known.classes[1:] or known.classes
            what = ", ".join(dataset.class_names[c] for c in shown)
            what = dataset.kind_names[known.kind] if known.kind >= 0 else what
            what += ", no mask" * source.lacks_mask(index)
            pools[split, what].append((split, what, source, index))
    return (one for turn in zip_longest(*pools.values()) for one in turn if one)


def _tile(sample: Sample, what: str, name: str) -> Image.Image:
    image = sample["image"]
    height, width = (max(1, side * _SIDE // max(image.shape[:2])) for side in image.shape[:2])
    image = resize_image(image, (height, width))
    image = image if image.dtype == np.uint8 else np.rint(image.clip(0, 1) * 255).astype(np.uint8)
    panels = [np.broadcast_to(image[..., :3], (height, width, 3))]
    if "mask" in sample:
        panels.append(_overlay(panels[0], sample))
    tile = Image.new(
        "RGB", (2 * _SIDE + 2 if "mask" in sample else _SIDE, height + _CAPTION), "white"
    )
    for number, panel in enumerate(panels):
        tile.paste(Image.fromarray(np.ascontiguousarray(panel)), (number * (width + 2), _CAPTION))
    pen, letters = ImageDraw.Draw(tile), tile.width // 6
    pen.text((0, 2), f"{what[:letters]}\n{name[-letters:]}".replace("\r", ""), "black", spacing=1)
    return tile


def _overlay(image: np.ndarray, sample: Sample) -> np.ndarray:
    """A colour for each class or kind, red for a defect of no kind, grey for ignored pixels."""
    size, mask = image.shape[:2], sample["mask"]
    hues = np.full((1, 256, 3), 255, np.uint8)
    hues[..., 0] = (np.arange(-1, 255) * 111) % 180
    colours = cv2.cvtColor(hues, cv2.COLOR_HSV2RGB)[0]
    colours[0], colours[IGNORE_INDEX] = _UNKNOWN, _IGNORED
    classes = resize_classes(sample.get("kind_mask", mask), size).astype(np.uint8)
    if "ignored" in sample:
        classes[resize_classes(sample["ignored"], size) > 0] = IGNORE_INDEX
    marked = (resize_defects(mask, size) > 0) | (classes > 0)  # Thin cracks stay visible.
    tinted = (0.45 * image + 0.55 * colours[classes]).astype(np.uint8)
    return np.where(marked[..., None], tinted, image)
