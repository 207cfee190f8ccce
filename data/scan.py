"""Checks every file that a layout lists, and makes a data set of them."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import cv2
import numpy as np

from towers.data.classes import DEFECT_CLASSES, Classes, interpret_masks
from towers.data.encoded import EncodedSource, MaskDecoder, checksum
from towers.data.files import Files
from towers.data.images import check_image, decode_image
from towers.data.masks import align, decode_class_mask, decode_defect_mask
from towers.data.problems import Problems, naming
from towers.data.source import NO_LABEL, SPLITS, Dataset, Source, Subset
from towers.errors import UserError

Item = TypeVar("Item")
Result = TypeVar("Result")

_CHUNK = 16  # Items a task. Small files cost less than handing them to a thread one by one.


@dataclass(frozen=True, slots=True)
class Entry:
    """One sample as a layout describes it. A defect label that is left out comes from the mask."""

    image: str
    mask: str | None = None
    label: int = NO_LABEL
    group: str = ""
    split: str = "train"
    where: str = ""  # The list and line that name it.
    key: str = ""  # The scan fills this in.


class FileSource(EncodedSource):
    def __init__(
        self, files: Files, entries: Sequence[Entry], kind: str, decode_mask: MaskDecoder
    ) -> None:
        super().__init__(
            [entry.label for entry in entries],
            [entry.image for entry in entries],
            [entry.group or entry.image for entry in entries],
            keys=[entry.key for entry in entries],
            decode_mask=decode_mask,
            blank_if_good=kind == "defect",
        )
        self._files = files
        self._masks = [None if kind == "defect" and e.label == 0 else e.mask for e in entries]

    def encoded(self, index: int) -> tuple[bytes, bytes | None]:
        mask = self._masks[index]
        return self._files.read(self.names[index]), self._files.read(mask) if mask else None


def scan(
    files: Files,
    entries: Sequence[Entry],
    kind: str,
    problems: Problems,
    classes: Classes | None = None,
    notes: Sequence[str] = (),
) -> Dataset:
    """The entries as a data set, or one error with their problems and those found earlier."""
    classes = Classes(DEFECT_CLASSES) if kind == "defect" else classes or Classes()
    entries = sorted(entries, key=lambda entry: entry.image)
    checked, deep, mask_values = [], [], {}
    pixel_counts = np.zeros(256, np.int64)
    results = in_threads(partial(_check, files, kind, classes), entries)
    for entry, result in zip(entries, results, strict=True):
        if isinstance(result, UserError):
            problems.add(entry.where, str(result))
            continue
        entry, is_deep, counts = result
        checked.append(entry)
        if is_deep:
            deep.append(entry.image)
        if counts is not None:
            pixel_counts += counts
            where = f"{entry.where}: {entry.mask}" if entry.where else str(entry.mask)
            mask_values[where] = np.flatnonzero(counts).astype(np.uint8)

    notes = list(notes)
    decode_mask: MaskDecoder = decode_defect_mask
    if kind == "segmentation":
        classes, decode_mask, said = interpret_masks(classes, pixel_counts, mask_values, problems)
        notes += said
    problems.raise_if_any()
    if kind == "defect":
        notes += mask_coverage([entry.mask is not None for entry in checked if entry.label == 1])
    if deep and all(decode_image(files.read(name)).max() < 16 for name in deep):
        notes.append(
            "The 16-bit images use 12 bits or fewer, so they are read as nearly black. "
            "Scale them to the full range."
        )
    by_split = {split: [entry for entry in checked if entry.split == split] for split in SPLITS}
    sources = {
        s: FileSource(files, part, kind, decode_mask) for s, part in by_split.items() if part
    }
    return gather(sources, classes, notes)


def gather(sources: Mapping[str, Source], classes: Classes, notes: Sequence[str] = ()) -> Dataset:
    """A data set from its splits' sources. Data that has no training split can be evaluated."""
    if not sources:
        raise UserError("The data lists no samples. Add some, or check the path.")
    return Dataset(
        train=sources.get("train") or Subset(next(iter(sources.values())), []),
        val=sources.get("val"),
        test=sources.get("test"),
        class_names=classes.names,
        palette=classes.palette,
        notes=tuple(notes),
    )


def mask_coverage(has_mask: Sequence[bool]) -> list[str]:
    """A note on the defective images, given which of them have a mask."""
    if not has_mask:
        return []
    rest = "" if all(has_mask) else "; the others train the decision only"
    return [f"{sum(has_mask)} of {len(has_mask)} defective images have a mask{rest}."]


def _check(
    files: Files, kind: str, classes: Classes, entry: Entry
) -> tuple[Entry, bool, np.ndarray | None]:
    """The completed entry, whether its image is 16-bit, and how often each class index occurs."""
    image = files.read(entry.image)
    with naming(entry.image):
        header = check_image(image)
    mask, counts, label = None, None, entry.label
    if entry.mask:
        mask = files.read(entry.mask)
        with naming(entry.mask):
            if kind == "defect":
                label = _verdict(align(decode_defect_mask(mask), header), entry)
            else:
                pixels = align(decode_class_mask(mask, classes.palette), header)
                counts = cv2.calcHist([pixels], [0], None, [256], [0, 256]).ravel().astype(np.int64)
    return replace(entry, label=label, key=checksum(image, mask)), header.mode[0] == "I", counts


def _verdict(mask: np.ndarray, entry: Entry) -> int:
    label = int(mask.any())
    if entry.label == NO_LABEL or entry.label == label:
        return label
    found, filed = ("marks a defect", "good") if label else ("is empty", "defective")
    raise UserError(
        f"the mask {found}, but {entry.image} is filed as {filed}. "
        "Correct the label, or correct or remove the mask."
    )


def in_threads(
    work: Callable[[Item], Result], items: Sequence[Item]
) -> Iterator[Result | UserError]:
    """Each item's result or UserError, in order."""

    def attempt(item: Item) -> Result | UserError:
        try:
            return work(item)
        except UserError as error:
            return UserError(str(error))  # Its traceback would keep the file's bytes alive.

    chunks = [items[start : start + _CHUNK] for start in range(0, len(items), _CHUNK)]
    pool = ThreadPoolExecutor(min(16, os.cpu_count() or 1))
    try:
        for results in pool.map(lambda chunk: [attempt(item) for item in chunk], chunks):
            yield from results
    finally:
        pool.shutdown(cancel_futures=True)
