"""Checks every file that a layout lists, and makes a data set of them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from towers.data.io.files import Files
from towers.data.io.problems import BadFile, some
from towers.data.scan.classes import DEFECT_CLASSES, Classes
from towers.data.scan.drawings import Drawn
from towers.data.scan.families import with_families
from towers.data.scan.inspecting import Surveyed, inspect, upright
from towers.data.scan.labelling import label_classes, label_defects
from towers.data.scan.likeness import DETAIL
from towers.data.scan.listing import Entry, Listing
from towers.data.scan.looks import masks_among
from towers.data.scan.stored import Checked, StoredSource
from towers.data.source import SPLITS, Dataset, Source, Subset
from towers.errors import UserError


def scan(files: Files, listing: Listing) -> Dataset:
    """The entries as a data set, or one error with their problems and those found earlier."""
    surveyed = _surveyed(files, listing, sorted(listing.entries, key=lambda entry: entry.image))
    surveyed = _photos(files, listing, _right_way_up(files, listing, surveyed))
    surveyed = _without_bare_copies(listing, surveyed)
    kinds: tuple[str, ...] = ()
    if listing.kind == "defect":
        classes = Classes(DEFECT_CLASSES)
        samples, decoding, kinds = label_defects(files, listing, surveyed)
    else:
        samples, decoding, classes = label_classes(listing, surveyed)
    listing.problems.raise_if_any()
    if listing.is_reviewed:
        samples = with_families(listing, samples, _details(surveyed, samples))
    blank = (one.entry for one in samples if one.entry.drawing and not one.entry.where)
    if good := [entry.image for entry in blank if entry.image in listing.presumed]:
        listing.notes.append(
            f"{len(good)} images have no annotation file, and count as good: {some(good, 3)}."
        )
    if resized := [one.sample.entry.image for one in surveyed if one.is_resized]:
        listing.notes.append(
            f"The masks of {len(resized)} images have another size, and are resized to fit: "
            f"{some(resized, 2)}."
        )
    if several := [one.entry.image for one in samples if len(one.entry.masks) > 1]:
        listing.notes.append(f"Several masks of one image are joined: {some(several, 2)}.")
    decoding = replace(decoding, stored_white=files.reading.stored_white)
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


def _surveyed(files: Files, listing: Listing, entries: Sequence[Entry]) -> list[Surveyed]:
    surveyed, work = [], partial(inspect, listing, files.reading.stored_white)
    for entry, result in zip(entries, files.each(work, entries), strict=True):
        if isinstance(result, UserError):
            listing.problems.record(entry.where, result)
        else:
            surveyed.append(result)
    return surveyed


def _right_way_up(files: Files, listing: Listing, surveyed: list[Surveyed]) -> list[Surveyed]:
    """Shapes that fit an image both ways were drawn as those that fit only one way."""
    ways = {one.way_up for one in surveyed} - {None, Drawn.EITHER}
    unclear = [one.sample.entry for one in surveyed if one.way_up is Drawn.EITHER]
    if not unclear or ways == {Drawn.STORED}:
        return surveyed
    surveyed = [one for one in surveyed if one.way_up is not Drawn.EITHER]
    if ways == {Drawn.UPRIGHT}:
        surveyed += _surveyed(files, listing, list(map(upright, unclear)))
        return sorted(surveyed, key=lambda one: one.sample.entry.image)
    for entry in unclear:
        what = (
            f"EXIF turns {entry.image}, but its size is given as stored, so its shapes may lie "
            "either way. If your tool showed it upright, swap its width and height there; if "
            "not, remove the image's EXIF orientation."
        )
        listing.problems.record(entry.where, BadFile(what))
    return surveyed


def _photos(files: Files, listing: Listing, surveyed: list[Surveyed]) -> list[Surveyed]:
    """Without masks that were taken for photos. Those may be the masks of any other image."""
    names, looks = [one.sample.entry.image for one in surveyed], [one.look for one in surveyed]
    sizes = [one.sample.known.size for one in surveyed]
    is_guessed = not files.reading.layout and listing.store is files
    alone = listing.kind != "classification" and not listing.masks_are_ours
    masks = masks_among(names, sizes, looks, alone, is_guessed) if listing.is_reviewed else []
    # One that has a mask or an annotation of its own was meant as a photo.
    masks = [
        i for i in masks if not (surveyed[i].sample.entry.masks or surveyed[i].sample.entry.where)
    ]
    for index in masks:
        what = (
            "it is taken for a photo, but looks like a mask. Move it into a folder called masks, "
            "under its image's name, or remove it."
        )
        listing.lose(names[index], BadFile(what))
    left_out = listing.in_doubt() | {names[index] for index in masks}
    return [one for one in surveyed if one.sample.entry.image not in left_out]


def _without_bare_copies(listing: Listing, surveyed: list[Surveyed]) -> list[Surveyed]:
    """A defect's file that was copied without its annotation must not pass for good."""
    if listing.kind == "classification" or not (listing.presumed and listing.is_reviewed):
        return surveyed
    marked = {
        one.sample.key.partition(":")[0]: one.sample.entry for one in surveyed if one.is_marked
    }
    kept = []
    for one in surveyed:
        entry, twin = one.sample.entry, marked.get(one.sample.key.partition(":")[0])
        if twin and entry.image in listing.presumed and entry.label != 1:
            what = (
                f"nothing marks it, but it is a copy of {twin.image}, which is marked. Remove it."
            )
            listing.problems.record(entry.image, BadFile(what))
        else:
            kept.append(one)
    return kept


def _details(surveyed: Sequence[Surveyed], samples: Sequence[Checked]) -> np.ndarray:
    by_name = {one.sample.entry.image: one.detail for one in surveyed}
    return np.frombuffer(bytearray().join(by_name[one.entry.image] for one in samples), DETAIL)
