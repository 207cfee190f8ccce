"""Finds how the files of a run before version 5 were read, which such a run does not store.

Today's readers refuse what is in doubt, and use more of a folder than those releases did. So each
layout is tried without its doubts, and only a reading that gives the run's samples is taken.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from towers.data.io.files import Files
from towers.data.io.problems import Problems
from towers.data.layouts import LAYOUTS, layout_named, packed, read_as, records
from towers.data.layouts.layout import Layout
from towers.data.scan.classes import Classes
from towers.data.scan.listing import Listing
from towers.data.source import Dataset
from towers.data.splits.leaks import image_keys
from towers.data.splits.pooling import pooled
from towers.errors import UserError

_PACKED = (records.LAYOUT, packed.IDX, packed.NPZ)


@dataclass(frozen=True)
class LostManifest:
    kind: str
    seen: Collection[str]  # The checksums of the images that training saw.
    is_own: Callable[[Dataset], bool]

    def open(self, files: Files) -> Dataset | None:
        named = files.reading.layout
        layouts = [layout_named(named)] if named else LAYOUTS
        # Packed samples leave no doubts, and no run stores a manifest of them.
        layouts = [one for one in layouts if self.kind in one.kinds and one not in _PACKED]
        for unused, layout in itertools.product(("", "masks", "class list"), layouts):
            with contextlib.suppress(UserError):
                if reason := layout.fits(files, self.kind):
                    [dataset] = read_as(files, self.kind, [(_without(unused, layout), reason)])
                    if self.is_own(dataset):
                        return dataset
                    if set(image_keys(pooled(dataset))).isdisjoint(self.seen):
                        return None  # Other data, which no reading will make the run's.
        return None


class _Unheeded(Problems):
    def raise_if_any(self, way_on: str | None = None) -> None:
        pass


def _without(unused: str, layout: Layout) -> Layout:
    def read(files: Files, listing: Listing) -> Dataset | None:
        listing.problems, listing.is_reviewed = _Unheeded(files.path, files.reading.skip_bad), False
        if unused == "class list":
            listing.classes = Classes(expected=listing.classes.expected)
        dataset = layout.read(files, listing)
        if unused == "masks":
            listing.entries = [replace(entry, masks=()) for entry in listing.entries]
        return dataset

    return replace(layout, read=read)
