"""Finds how the files of a run of version 1 or 2 were read, which such a run does not store.

Today's readers refuse what is in doubt, and use more of a folder than those releases did. So each
layout is tried without its doubts, and only a reading that gives the run's fingerprint is taken.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from towers.data.io.files import Files
from towers.data.io.problems import Problems
from towers.data.layouts import LAYOUTS, read_as
from towers.data.layouts.layout import Layout
from towers.data.scan.classes import Classes
from towers.data.scan.listing import Listing
from towers.data.source import Dataset
from towers.data.splits.drawing import image_keys
from towers.data.splits.pooling import pooled
from towers.errors import UserError


@dataclass(frozen=True)
class LostManifest:
    kind: str
    seen: Collection[str]  # The checksums of the images that training saw.
    is_own: Callable[[Dataset], bool]

    def open(self, files: Files) -> Dataset | None:
        layouts = [one for one in LAYOUTS if self.kind in one.kinds]
        for unused, layout in itertools.product(("", "masks", "class list"), layouts):
            with contextlib.suppress(UserError):
                if reason := layout.fits(files, self.kind):
                    dataset = read_as(files, self.kind, _without(unused, layout), reason)
                    if self.is_own(dataset):
                        return dataset
                    if set(image_keys(pooled(dataset))).isdisjoint(self.seen):
                        return None  # Other data, which no reading will make the run's.
        return None


class _Unheeded(Problems):
    def raise_if_any(self) -> None:
        pass


def _without(unused: str, layout: Layout) -> Layout:
    def read(files: Files, listing: Listing) -> Dataset | None:
        listing.problems = _Unheeded(files.path)
        if unused == "class list":
            listing.classes = Classes(expected=listing.classes.expected)
        dataset = layout.read(files, listing)
        if unused == "masks":
            listing.entries = [replace(entry, masks=()) for entry in listing.entries]
        return dataset

    return replace(layout, read=read)
