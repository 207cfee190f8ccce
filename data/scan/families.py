"""Finds the images that are copies of one another, or show one part. They form a *family*."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from towers.data.scan.likeness import link_copies
from towers.data.scan.listing import Listing
from towers.data.scan.stored import Checked
from towers.data.source import NO_LABEL
from towers.data.splits.linking import Links

_ROBOFLOW = re.compile(r"([^/]+)\.rf\.[0-9A-Za-z]{16,}\.\w+$")  # Before it stands the photo's name.
_SERIAL = re.compile(
    r"(?<![a-z])(?:sn|serial)[-_ ]?(([a-z]{0,3}\d{2,})(?:[-_]\d{2,})?)", re.IGNORECASE
)
_LEAST_SERIALS = 3  # Fewer are a camera's or a line's.
_MOST_AUGMENTED = 50  # More are different photos that all had one name, such as image.jpg.


def with_families(
    listing: Listing, samples: Sequence[Checked], details: np.ndarray
) -> list[Checked]:
    """Each sample of a family is told the first of it."""
    links, names = Links(len(samples)), [one.entry.image for one in samples]
    labels = [one.entry.label for one in samples]
    details["label"] = labels if listing.kind == "defect" else NO_LABEL
    links.join_equal(one.key.partition(":")[0] for one in samples)
    link_copies(details, links)
    links.join_equal(_photos(names, labels if listing.kind == "classification" else None))
    links.join_equal(_serials(names))
    if found := [i for i in range(len(samples)) if links.first(i) != i]:
        listing.notes.append(
            f"{len(found)} images are copies of others, or share their serial number. They are "
            f"grouped, such as {names[found[0]]} with {names[links.first(found[0])]}."
        )
    links.join_equal(one.entry.group for one in samples)
    firsts = [links.first(index) for index in range(len(samples))]
    sizes = Counter(firsts)
    return [
        replace(one, known=replace(one.known, original=names[first])) if sizes[first] > 1 else one
        for one, first in zip(samples, firsts, strict=True)
    ]


def _photos(names: Sequence[str], labels: Sequence[int] | None) -> list[object]:
    """Each class may have had a photo of the same name."""
    matches = (".rf." in name and _ROBOFLOW.search(name) for name in names)
    photos = [m and (m[1], labels and labels[i]) for i, m in enumerate(matches)]
    counts = Counter(photos)
    return [photo if counts[photo] <= _MOST_AUGMENTED else None for photo in photos]


def _serials(names: Sequence[str]) -> list[str]:
    """In SN1042-001, the second number may count the shots, and in SN2024-001 the parts."""
    matches = [_SERIAL.search(name) for name in names]
    for extent in (2, 1):
        serials = [match[extent].lower() if match else "" for match in matches]
        counts = Counter(filter(None, serials))
        if len(counts) >= _LEAST_SERIALS and 2 * max(counts.values()) <= len(names):
            return serials
    return []
