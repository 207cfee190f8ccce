"""Keeps the pictures without a label apart from the splits, and out of all that tests."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from towers.data.io.files import Files
from towers.data.io.options import Reading
from towers.data.layouts import read_as
from towers.data.layouts.layout import Layout
from towers.data.layouts.pairing import pair_masks
from towers.data.scan.likeness import details_of, originals
from towers.data.scan.listing import Listing
from towers.data.scan.scaling import scaled
from towers.data.source import NO_LABEL, Dataset, Pool, Sample, Source, Subset
from towers.errors import UserError


class _Unlabelled(Subset):
    def __init__(self, source: Source, indices: np.ndarray) -> None:
        super().__init__(source, indices)
        self.labels = np.full(len(self), NO_LABEL)

    def get(self, index: int) -> Sample:
        targets = ("label", "mask", "kind", "kind_mask", "ignored")
        return {name: values for name, values in super().get(index).items() if name not in targets}

    def lacks_mask(self, index: int) -> bool:
        return False


def set_apart(dataset: Dataset) -> Dataset:
    """If no sample has a label, that is more likely a mistake, which the task will name."""
    lacks = dataset.train.labels == NO_LABEL
    if lacks.all() or not lacks.any() or dataset.train.is_stream:
        return dataset
    train, others = (Subset(dataset.train, np.flatnonzero(each)) for each in (~lacks, lacks))
    return replace(dataset, train=train, unlabelled=joined(dataset.unlabelled, others))


def with_unlabelled(dataset: Dataset, folder: str | None) -> Dataset:
    """Takes data that has its splits and its scale. `folder` holds further pictures."""
    if not (folder or dataset.unlabelled):
        return dataset
    own, notes = dataset.unlabelled, list(dataset.notes)
    held = [dataset.splits[name] for name in ("val", "test") if name in dataset.splits]
    groups = {group for one in held if one.groups != one.names for group in one.groups}
    is_held = [group in groups for group in own.groups] if own else []
    if folder:
        read = _read(folder, dataset)
        own, is_held = joined(own, read.train), is_held + [False] * len(read.train)
        notes += [note for note in read.notes if note not in notes]
    assert own
    details, leaks = details_of(own), np.array(is_held)
    details["label"] = NO_LABEL
    for source in held:
        leaks |= originals(details, details_of(source)) >= 0
    if leaks.any():
        notes.append(f"{leaks.sum()} unlabelled pictures are left out, since val or test has them.")
    kept = _Unlabelled(own, np.flatnonzero(~leaks))
    return replace(dataset, unlabelled=kept if len(kept) else None, notes=tuple(notes))


def joined(first: Source | None, second: Source) -> Source:
    if not first:
        return second
    places = [(one, index) for one in (first, second) for index in range(len(one))]
    return Pool(places, first.names + second.names, first.groups + second.groups)


def _list(files: Files, listing: Listing) -> None:
    listing.is_reviewed = False  # Whatever lies beside them says nothing that is wanted.
    for image in pair_masks(files).masks_of:
        listing.add(image, label="good")
    if not listing.entries:
        raise UserError(f"--unlabelled_dir {files.path} holds no images. Check the path.")


def _read(folder: str, like: Dataset) -> Dataset:
    files = Files(folder, Reading(skip_bad=like.reading.skip_bad))
    [read] = read_as(files, "defect", [(Layout("unlabelled", _list), "")])
    read = replace(read, notes=tuple(read.findings.skipped if read.findings else ()))
    return scaled(read, like.pixel_scale, is_own=False) if like.pixel_scale else read
