"""Checks every file that a layout lists, and makes a data set of them."""

from __future__ import annotations

import hashlib
import os
import zlib
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import cv2
import numpy as np

from towers.data.io.files import Files
from towers.data.io.images import inspect_image
from towers.data.io.masks import align, decode_class_mask, decode_defect_mask
from towers.data.io.problems import BadFile, naming, some
from towers.data.io.storage import Unreachable
from towers.data.scan.classes import DEFECT_CLASSES, Classes
from towers.data.scan.defect_values import Codes, survey_codes
from towers.data.scan.labelling import Surveyed, label_classes, label_defects
from towers.data.scan.listing import Entry, Listing, Store
from towers.data.scan.stored import Checked, Decoding, StoredSource, read_marks
from towers.data.source import SPLITS, Dataset, Source, Subset
from towers.errors import UserError

Item = TypeVar("Item")
Result = TypeVar("Result")

_CHUNK = 16  # Items a task. A small file costs less than handing it to a thread.


def scan(files: Files, listing: Listing) -> Dataset:
    """The entries as a data set, or one error with their problems and those found earlier."""
    entries = sorted(listing.entries, key=lambda entry: entry.image)
    inspector = _Inspector(listing.store, listing.kind, listing.classes)
    surveyed = []
    for entry, result in zip(entries, in_threads(inspector, entries), strict=True):
        if isinstance(result, UserError):
            listing.problems.record(entry.where, result)
        else:
            surveyed.append(result)
    kinds: tuple[str, ...] = ()
    if listing.kind == "defect":
        classes = Classes(DEFECT_CLASSES)
        samples, decoding, kinds = label_defects(files, listing, surveyed)
    else:
        samples, decoding, classes = label_classes(listing, surveyed)
    listing.problems.raise_if_any()
    if resized := [one.sample.entry.image for one in surveyed if one.is_resized]:
        listing.notes.append(
            f"The masks of {len(resized)} images have another size, and are resized to fit: "
            f"{some(resized, 2)}."
        )
    if several := [one.entry.image for one in samples if len(one.entry.masks) > 1]:
        listing.notes.append(f"Several masks of one image are joined: {some(several, 2)}.")
    parts = {split: [one for one in samples if one.entry.split == split] for split in SPLITS}
    sources = {s: StoredSource(listing.store, part, decoding) for s, part in parts.items() if part}
    if not sources and listing.problems.skipped:
        raise UserError(f"No file can be read: {some(listing.problems.skipped, 3)}")
    return replace(gather(sources, classes, listing.notes), kind_names=kinds)


def gather(sources: Mapping[str, Source], classes: Classes, notes: Sequence[str] = ()) -> Dataset:
    """A data set from its splits. One without a training split can still be evaluated."""
    if not sources:
        raise UserError("The data lists no samples. Add some, or check the path.")
    if classes.expected not in ((), classes.names):
        labels = np.concatenate([source.labels for source in sources.values()])
        classes, indices = classes.as_expected(np.unique(labels).tolist())
        for source in sources.values():
            source.labels = indices[source.labels]
    return Dataset(
        train=sources.get("train") or Subset(next(iter(sources.values())), []),
        val=sources.get("val"),
        test=sources.get("test"),
        class_names=classes.names,
        palette=classes.palette,
        notes=tuple(dict.fromkeys([*notes, *classes.notes])),
    )


@dataclass(frozen=True)
class _Inspector:
    store: Store
    kind: str
    classes: Classes

    def __call__(self, entry: Entry) -> Surveyed:
        try:
            return self._survey(entry)
        except Unreachable:
            raise
        except UserError as error:
            raise BadFile(str(error)) from None

    def _survey(self, entry: Entry) -> Surveyed:
        image = self.store.read(entry.image)
        with naming(entry.image):
            header, known = inspect_image(image)
        known = replace(known, has_mask=bool(entry.masks or entry.drawing))
        key = hashlib.sha256(image).hexdigest()[:16]
        sample = Checked(entry, key, header.channels, header.orientation, known)
        if entry.drawing:
            return self._drawn(sample)
        found: list[Any] = []
        is_marked = is_resized = False
        for name in entry.masks:
            data = self.store.read(name)
            key += f":{zlib.crc32(data):08x}"
            with naming(name):
                if self.kind == "defect":
                    mask = decode_defect_mask(data)
                    found.append(survey_codes(data, mask, self.classes))
                else:
                    mask = decode_class_mask(data, self.classes.palette)
                    found.append((_counts(mask), data.startswith(b"\xff\xd8")))
                is_marked |= bool(align(mask, header.shape, header.orientation).any())
            is_resized |= mask.shape not in (header.shape, header.stored_shape)
        return Surveyed(replace(sample, key=key), tuple(found), is_marked, is_resized)

    def _drawn(self, sample: Checked) -> Surveyed:
        """A drawing is surveyed as the mask of class indices that it gives."""
        drawing, decoding = sample.entry.drawing, Decoding(self.kind, self.classes.drawn)
        with naming(sample.entry.image):
            mask = read_marks(self.store, sample, decoding)
            assert drawing and mask is not None
            if any(decoding.drawn[shape.name] for shape in drawing.shapes) and not mask.any():
                raise UserError("its shapes lie outside it. Correct or remove them.")
        counts = _counts(mask)
        areas = {int(value) + 1: int(counts[value + 1]) for value in np.flatnonzero(counts[1:])}
        found = Codes(areas) if self.kind == "defect" else (counts, False)
        key = f"{sample.key}:{zlib.crc32(np.ascontiguousarray(mask).data):08x}"
        is_resized = sorted(drawing.size or mask.shape) != sorted(mask.shape)
        return Surveyed(replace(sample, key=key), (found,), bool(areas), is_resized)


def _counts(mask: np.ndarray) -> np.ndarray:
    return cv2.calcHist([mask], [0], None, [256], [0, 256]).ravel().astype(np.int64)


def in_threads(
    work: Callable[[Item], Result], items: Sequence[Item], chunk: int = _CHUNK
) -> Generator[Result | UserError, None, None]:
    """Each item's result or UserError, in order."""

    def attempt(item: Item) -> Result | UserError:
        try:
            return work(item)
        except UserError as error:
            return type(error)(str(error))  # Its traceback would keep the file's bytes alive.

    chunks = [items[start : start + chunk] for start in range(0, len(items), chunk)]
    pool = ThreadPoolExecutor(min(16, os.cpu_count() or 1))
    try:
        for results in pool.map(lambda part: [attempt(item) for item in part], chunks):
            yield from results
    finally:
        pool.shutdown(cancel_futures=True)
