"""Gives samples their labels, parts and kinds of defect, once all masks have been surveyed."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from towers.data.io.files import Files
from towers.data.io.problems import BadFile, some
from towers.data.scan.classes import Classes, is_background
from towers.data.scan.defect_values import ANY_KIND, DefectValues, interpret_codes
from towers.data.scan.inspecting import Surveyed
from towers.data.scan.listing import Entry, Listing
from towers.data.scan.mask_doubts import doubt_masks
from towers.data.scan.mask_values import MaskSurvey, interpret_masks
from towers.data.scan.stored import Checked, Decoding
from towers.data.source import IGNORE_INDEX, NO_KIND, NO_LABEL
from towers.errors import UserError

_LEAST_PARTS = 3  # One for each split.
_FEW_EMPTY = 0.2  # Of the masks of defects. Where more are empty, the labels are in doubt.
_LARGEST_PART = 0.9  # Its share of a class, which must leave some for the other splits.


def label_classes(
    listing: Listing, surveyed: Sequence[Surveyed]
) -> tuple[list[Checked], Decoding, Classes]:
    """For classification, where nothing is left to do, and for segmentation."""
    classes, samples = listing.classes, [one.sample for one in surveyed]
    if listing.kind != "segmentation":
        return samples, Decoding(listing.kind), classes
    survey = MaskSurvey()
    for one in surveyed:
        entry = one.sample.entry
        for name, found in zip(entry.masks or (entry.image,), one.masks, strict=False):
            survey.add(f"{entry.where}: {name}" if entry.where else name, *found)
    classes.refuse_title(np.flatnonzero(survey.counts[:-1]).tolist(), True)
    named, table = interpret_masks(classes, survey, listing.problems)
    present = [
        {int(index) for counts, _ in one.masks for index in table[counts > 0]} - {IGNORE_INDEX}
        for one in surveyed
    ]
    samples = [
        replace(one, known=replace(one.known, classes=tuple(sorted(indices))))
        for one, indices in zip(samples, present, strict=True)
    ]
    samples = _grouped(listing, samples, present)
    drawn = {name: int(table[value]) for name, value in classes.drawn.items()}
    return (
        samples,
        Decoding(listing.kind, drawn, classes=tuple(table.tolist()), palette=classes.palette),
        named,
    )


def label_defects(
    files: Files, listing: Listing, surveyed: Sequence[Surveyed]
) -> tuple[list[Checked], Decoding, tuple[str, ...]]:
    codes = [codes for one in surveyed for codes in one.masks]
    is_binary = files.reading.binary_masks
    values = DefectValues() if is_binary else interpret_codes(codes, listing.classes)
    if listing.is_reviewed and not (listing.masks_are_ours or is_binary):
        pairs = (zip(one.sample.entry.masks, one.masks, strict=False) for one in surveyed)
        masks = dict(chain.from_iterable(pairs))
        doubt_masks(masks, values, listing.classes.ignores)
    if values.ignores:
        listing.notes.append(f"Mask pixels with the value {IGNORE_INDEX} are ignored.")
    samples, areas = _with_verdicts(listing, surveyed, values)
    if masked := [one.known.has_mask for one in samples if one.entry.label == 1]:
        rest = "" if all(masked) else "; the others teach less"
        listing.notes.append(f"{sum(masked)} of {len(masked)} defective images have a mask{rest}.")
    samples = _grouped(listing, samples, [{one.entry.label} for one in samples])

    origin, kinds, of_marks = _kinds(samples, areas, values)
    found = tuple(of_marks.values()) or tuple(sorted(set(kinds) - {""}))
    names = files.reading.kinds
    if names is None and len(found) >= ANY_KIND:
        listing.notes.append(f"{origin} give over {ANY_KIND - 1} kinds, so none is told apart.")
    elif names is None and len(found) > 1:
        names = found
        listing.notes.append(f"{origin} are taken as kinds of defect: {some(names, 12)}.")
    elif names and (unknown := [name for name in found if name not in names]):
        listing.notes.append(f"The run does not know these kinds of defect: {some(unknown)}.")
    index = {name: number for number, name in enumerate(names or ())}
    table = np.full(256, ANY_KIND, np.uint8)
    table[[0, IGNORE_INDEX]] = 0
    for mark, name in of_marks.items():
        table[mark] = index.get(name, NO_KIND) + 1
    samples = [
        replace(one, known=replace(one.known, kind=index.get(kind, NO_KIND), kind_name=kind))
        if kind and (names or len(found) > 1)
        else one
        for one, kind in zip(samples, kinds, strict=True)
    ]
    drawn = {name: values.table.get(value, 0) for name, value in listing.classes.drawn.items()}
    decoding = Decoding("defect", drawn, values, tuple(table.tolist()) if names else ())
    return samples, decoding, names or ()


def _with_verdicts(
    listing: Listing, surveyed: Sequence[Surveyed], values: DefectValues
) -> tuple[list[Checked], list[Counter[int]]]:
    """The samples that have a sound label, and the area of each one's marks."""
    samples, areas, unmasked = [], [], []
    # Where good images have black masks, one without any has lost it.
    with_blanks = {one.sample.entry.folder for one in surveyed if one.masks and not one.is_marked}
    for one in _without_empty_masks(listing, surveyed):
        entry, area = one.sample.entry, Counter[int]()
        for codes in one.masks if values.table else ():
            for code, pixels in codes.areas.items():
                area[values.table[code]] += pixels
        del area[0], area[IGNORE_INDEX]
        with listing.problems.at(entry.where):
            label = entry.label
            if one.masks:
                label = _verdict(bool(area) if values.table else one.is_marked, entry)
            elif label == NO_LABEL and entry.folder in with_blanks:
                raise BadFile(
                    f"{entry.image}: the image has no mask, though other good images have one. "
                    "Add it (all black if good), or sort the images into good/ and defect/."
                )
            elif label == NO_LABEL:
                label = 0
                unmasked.append(entry.image)
            samples.append(replace(one.sample, entry=replace(entry, label=label)))
            areas.append(area)
    if unmasked:
        listing.notes.append(
            f"{len(unmasked)} images have no mask file, and count as good: {some(unmasked, 3)}."
        )
    return samples, areas


def _without_empty_masks(listing: Listing, surveyed: Sequence[Surveyed]) -> Sequence[Surveyed]:
    """Public sets have a few defects whose masks were left empty."""
    masked = [one for one in surveyed if one.masks and one.sample.entry.label == 1]
    empty = {one.sample.entry.image for one in masked if not one.is_marked}
    if not 0 < len(empty) <= _FEW_EMPTY * len(masked):
        return surveyed
    listing.notes.append(
        f"{len(empty)} defective images have an empty mask, and count as having none: "
        f"{some(sorted(empty), 10)}."
    )

    def unmasked(one: Surveyed) -> Surveyed:
        entry = replace(one.sample.entry, masks=(), drawing=None)
        known = replace(one.sample.known, has_mask=False)
        return replace(one, sample=replace(one.sample, entry=entry, known=known), masks=())

    return [unmasked(one) if one.sample.entry.image in empty else one for one in surveyed]


def _verdict(is_marked: bool, entry: Entry) -> int:
    if entry.label in (NO_LABEL, is_marked):
        return int(is_marked)
    found, filed = ("marks a defect", "good") if is_marked else ("is empty", "defective")
    raise UserError(
        f"{some(entry.masks) or entry.image}: the mask {found}, but {entry.image} is filed as "
        f"{filed}. Correct the label, or correct or remove the mask."
    )


def _grouped(
    listing: Listing, samples: list[Checked], classes: Sequence[Collection[int]]
) -> list[Checked]:
    """With each folder as a group, if the folders are parts."""
    folders = [one.entry.folder for one in samples]
    names = sorted(set(folders) - {""})
    if len(names) < _LEAST_PARTS or not listing.folders_may_be_parts:
        return samples
    if not can_be_parts(folders, classes):
        listing.notes.append(
            f"The folders ({some(names, 2)}) are not taken as parts, since some split would then "
            "lack a class. To keep the pictures of a part together, give a CSV with a group column."
        )
        return samples
    listing.notes.append(f"Each folder ({some(names, 2)}) is one part and stays in one split.")
    return [
        replace(one, entry=replace(one.entry, group=one.entry.folder, folder="")) for one in samples
    ]


def can_be_parts(folders: Sequence[str], classes: Sequence[Collection[int]]) -> bool:
    """Whether each split can get each class that has enough samples, with no folder divided."""
    spread = defaultdict[int, Counter[str | int]](Counter)
    for number, (folder, present) in enumerate(zip(folders, classes, strict=True)):
        for index in present:
            spread[index][folder or number] += 1
    return all(
        len(counts) >= _LEAST_PARTS and max(counts.values()) <= _LARGEST_PART * counts.total()
        for counts in spread.values()
        if counts.total() >= _LEAST_PARTS
    )


def _kinds(
    samples: Sequence[Checked], areas: Sequence[Counter[int]], values: DefectValues
) -> tuple[str, list[str], Mapping[int, str]]:
    """Where the kinds come from, each sample's, and the kind of each mark that has one.

    Names count for more than bare mask values, which may only number the defects of an image.
    """
    entries = [one.entry for one in samples]
    listed = [entry.kind if entry.label == 1 else "" for entry in entries]
    if any(listed) and not (values.is_named and set(listed) - {""} <= set(values.kind_names)):
        return "The names in the list", listed, {}
    of_marks = dict(enumerate(values.kind_names, 1))
    defective = Counter(entry.folder for entry in entries if entry.label == 1)
    sizes = Counter(entry.folder for entry in entries)
    folders = {folder for folder, count in defective.items() if 2 * count > sizes[folder]} - {""}
    folders = {folder for folder in folders if not is_background(folder)}
    if len(folders) > (1 if of_marks else 0) and not (values.is_named and len(of_marks) > 1):
        own = [e.folder if e.label == 1 and e.folder in folders else "" for e in entries]
        return "The folders", own, {}
    largest = [of_marks.get(area.most_common(1)[0][0], "") if area else "" for area in areas]
    origin = "The annotated classes" if values.is_named else "The masks' values"
    return origin, [given or kind for given, kind in zip(listed, largest, strict=True)], of_marks
