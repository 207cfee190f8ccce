"""Samples that are read and decoded each time they are asked for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from towers.data.io.images import decode_pixels
from towers.data.io.masks import Colour, align, decode_class_mask
from towers.data.io.problems import naming
from towers.data.scan.defect_values import ANY_KIND, DefectValues
from towers.data.scan.listing import Entry, Store
from towers.data.source import IGNORE_INDEX, Known, Sample, Source


@dataclass(frozen=True, slots=True)
class Checked:
    """An entry, and what the scan has learnt of it."""

    entry: Entry
    key: str
    channels: int
    orientation: int
    known: Known


@dataclass(frozen=True)
class Decoding:
    """How the files of one data set are read."""

    kind: str
    drawn: Mapping[str, int] = field(default_factory=dict)  # The value of each shape's name.
    defects: DefectValues = field(default_factory=DefectValues)
    kinds: tuple[int, ...] = ()  # Turns the marks of defects into those of the data set's kinds.
    classes: tuple[int, ...] = ()  # Turns the values of a segmentation mask into classes.
    palette: tuple[Colour, ...] = ()
    stored_white: bool = False  # As in `Reading`.

    def decode_mask(self, data: bytes) -> np.ndarray:
        if self.kind == "defect":
            return self.defects.marks(data)
        return np.array(self.classes, np.uint8)[decode_class_mask(data, self.palette)]


def read_marks(store: Store, one: Checked, decoding: Decoding) -> np.ndarray | None:
    """The entry's masks or its drawing, at the size of its upright image."""
    entry, size = one.entry, one.known.size
    assert size
    if drawing := entry.drawing:
        return align(
            drawing.mask(drawing.size or size, dict(decoding.drawn)), size, one.orientation
        )
    masks = []
    for name in entry.masks:
        data = store.read(name)
        with naming(name):
            masks.append(align(decoding.decode_mask(data), size, one.orientation))
    return np.maximum.reduce(masks) if masks else None


class StoredSource(Source):
    """Its images keep the type and the values that their files have."""

    def __init__(self, store: Store, samples: Sequence[Checked], decoding: Decoding) -> None:
        entries = [one.entry for one in samples]
        super().__init__(
            [entry.label for entry in entries],
            [entry.image for entry in entries],
            [one.entry.group or one.known.original or one.entry.image for one in samples],
        )
        self._store, self.samples, self.decoding = store, samples, decoding
        self.channels = max((one.channels for one in samples), default=0) or None

    def encoded_image(self, index: int) -> bytes:
        return self._store.read(self.names[index])

    def get(self, index: int) -> Sample:
        image, one, decoding = self.encoded_image(index), self.samples[index], self.decoding
        with naming(self.names[index]):
            sample = {"image": decode_pixels(image, decoding.stored_white)}
            if decoding.kind != "defect":
                marks = read_marks(self._store, one, decoding)
                return sample if marks is None else sample | {"mask": marks}
            is_blank = self.labels[index] == 0 and not decoding.defects.ignores
            marks = None if is_blank else read_marks(self._store, one, decoding)
        if marks is None:
            marks = np.zeros(sample["image"].shape[:2], np.uint8)
        defects = (marks > 0) & (marks != IGNORE_INDEX)
        if not self.lacks_mask(index):
            sample["mask"] = defects.view(np.uint8)
        if decoding.kinds:
            table = np.array(decoding.kinds, np.uint8)
            table[table == ANY_KIND] = one.known.kind + 1
            sample |= {"kind": np.array(one.known.kind, np.int64), "kind_mask": table[marks]}
        if decoding.defects.ignores:
            sample["ignored"] = (marks == IGNORE_INDEX).view(np.uint8)
        return sample

    def content_key(self, index: int) -> str:
        """Checksums as "image:mask", so that copies of an image can be found by the first."""
        return self.samples[index].key

    def lacks_mask(self, index: int) -> bool:
        is_defect = self.decoding.kind == "defect" and self.labels[index] == 1
        return bool(is_defect and not self.samples[index].known.has_mask)

    def known(self, index: int) -> Known:
        return self.samples[index].known
