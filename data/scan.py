"""Checks every file that a layout lists, and makes a data set of them."""

from __future__ import annotations

import hashlib
import os
import zlib
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol, TypeVar

import cv2
import numpy as np

from towers.data.reading.classes import DEFECT_CLASSES, Classes
from towers.data.reading.images import check_image, decode_image, opened
from towers.data.reading.mask_values import MaskDecoder, MaskSurvey, interpret_masks
from towers.data.reading.masks import align, decode_class_mask, decode_defect_mask
from towers.data.reading.problems import Problems, naming
from towers.data.source import NO_LABEL, SPLITS, Dataset, Sample, Source, Subset
from towers.errors import UserError

Item = TypeVar("Item")
Result = TypeVar("Result")

_CHUNK = 16  # Items a task. A small file costs less than handing it to a thread.


class Store(Protocol):
    """Encoded images by name: a folder, a zip or TFRecords."""

    def read(self, name: str) -> bytes: ...


@dataclass(frozen=True, slots=True)
class Entry:
    """One sample as a layout describes it. A defect label that is left out comes from the mask."""

    image: str
    mask: str | None = None
    label: int = NO_LABEL
    group: str = ""
    split: str = "train"
    where: str = ""  # The list and line that name it.
    key: str = ""  # The scan fills in this and the next.
    channels: int = 0


class StoredSource(Source):
    """Samples that are read and decoded each time they are asked for."""

    def __init__(
        self, store: Store, entries: Sequence[Entry], kind: str, decode_mask: MaskDecoder
    ) -> None:
        super().__init__(
            [entry.label for entry in entries],
            [entry.image for entry in entries],
            [entry.group or entry.image for entry in entries],
        )
        self._store, self._kind, self._decode_mask = store, kind, decode_mask
        self._masks = [entry.mask for entry in entries]
        self._keys = [entry.key for entry in entries]
        self.channels = max((entry.channels for entry in entries), default=0) or None

    def encoded_image(self, index: int) -> bytes:
        return self._store.read(self.names[index])

    def get(self, index: int) -> Sample:
        image = self.encoded_image(index)
        with naming(self.names[index]):
            sample = {"image": decode_image(image)}
            if self._kind == "defect" and self.labels[index] == 0:
                sample["mask"] = np.zeros(sample["image"].shape[:2], np.uint8)
            elif name := self._masks[index]:
                mask = self._decode_mask(self._store.read(name))
                with opened(image) as (_, header):
                    sample["mask"] = align(mask, header)
        return sample

    def content_key(self, index: int) -> str:
        """Checksums as "image:mask", so that copies of an image can be found by the first."""
        return self._keys[index]

    def lacks_mask(self, index: int) -> bool:
        return self._kind == "defect" and self.labels[index] == 1 and not self._masks[index]


def scan(
    store: Store,
    entries: Sequence[Entry],
    kind: str,
    problems: Problems,
    classes: Classes,
    notes: Sequence[str] = (),
) -> Dataset:
    """The entries as a data set, or one error with their problems and those found earlier."""
    entries = sorted(entries, key=lambda entry: entry.image)
    checked, deep, survey = [], [], MaskSurvey()
    results = in_threads(partial(_check, store, kind, classes), entries)
    for entry, result in zip(entries, results, strict=True):
        if isinstance(result, UserError):
            problems.add(entry.where, str(result))
            continue
        entry, is_deep, mask = result
        checked.append(entry)
        if is_deep:
            deep.append(entry.image)
        if mask:
            survey.add(f"{entry.where}: {entry.mask}" if entry.where else str(entry.mask), *mask)

    notes = list(notes)
    decode_mask: MaskDecoder = decode_defect_mask
    if kind == "segmentation":
        classes, decode_mask = interpret_masks(classes, survey, problems)
    elif kind == "defect":
        classes = Classes(DEFECT_CLASSES)
        if masked := [entry.mask is not None for entry in checked if entry.label == 1]:
            rest = "" if all(masked) else "; the others train the decision only"
            notes.append(f"{sum(masked)} of {len(masked)} defective images have a mask{rest}.")
    problems.raise_if_any()
    if deep and all(decode_image(store.read(name)).max() < 16 for name in deep):
        notes.append(
            "The 16-bit images use 12 bits or fewer, so they are read as nearly black. "
            "Scale them to the full range."
        )
    parts = {split: [entry for entry in checked if entry.split == split] for split in SPLITS}
    sources = {s: StoredSource(store, part, kind, decode_mask) for s, part in parts.items() if part}
    return gather(sources, classes, notes)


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


def _check(
    store: Store, kind: str, classes: Classes, entry: Entry
) -> tuple[Entry, bool, tuple[np.ndarray, bool] | None]:
    """The completed entry, whether it is 16-bit, and a class mask's counts and if it is a JPEG."""
    image = store.read(entry.image)
    with naming(entry.image):
        header = check_image(image)
    key, surveyed, label = hashlib.sha256(image).hexdigest()[:16], None, entry.label
    if entry.mask:
        mask = store.read(entry.mask)
        key += f":{zlib.crc32(mask):08x}"
        with naming(entry.mask):
            if kind == "defect":
                label = _verdict(align(decode_defect_mask(mask), header), entry)
            else:
                pixels = align(decode_class_mask(mask, classes.palette), header)
                counts = cv2.calcHist([pixels], [0], None, [256], [0, 256]).ravel().astype(np.int64)
                surveyed = counts, mask.startswith(b"\xff\xd8")
    entry = replace(entry, label=label, key=key, channels=header.channels)
    return entry, header.mode[0] == "I", surveyed


def _verdict(mask: np.ndarray, entry: Entry) -> int:
    label = int(mask.any())
    if entry.label in (NO_LABEL, label):
        return label
    found, filed = ("marks a defect", "good") if label else ("is empty", "defective")
    raise UserError(
        f"the mask {found}, but {entry.image} is filed as {filed}. "
        "Correct the label, or correct or remove the mask."
    )


def in_threads(
    work: Callable[[Item], Result], items: Sequence[Item], chunk: int = _CHUNK
) -> Generator[Result | UserError, None, None]:
    """Each item's result or UserError, in order."""

    def attempt(item: Item) -> Result | UserError:
        try:
            return work(item)
        except UserError as error:
            return UserError(str(error))  # Its traceback would keep the file's bytes alive.

    chunks = [items[start : start + chunk] for start in range(0, len(items), chunk)]
    pool = ThreadPoolExecutor(min(16, os.cpu_count() or 1))
    try:
        for results in pool.map(lambda part: [attempt(item) for item in part], chunks):
            yield from results
    finally:
        pool.shutdown(cancel_futures=True)
