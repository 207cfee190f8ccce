"""Every image has a mask, beside it or in a parallel folder. KolektorSDD and KolektorSDD2."""

from __future__ import annotations

from towers.data.class_lists import read_classes
from towers.data.files import Files
from towers.data.layouts.folders import pair_masks, part_groups, place_of
from towers.data.scan import Entry, scan
from towers.data.source import Dataset


def masks_beside(files: Files, kind: str) -> bool:
    masks = pair_masks(files).masks
    return bool(masks) and not any(place_of(mask).holds_masks for mask in masks)


def masks_apart(files: Files, kind: str) -> bool:
    return any(place_of(mask).holds_masks for mask in pair_masks(files).masks)


def read(files: Files, kind: str) -> Dataset:
    pairs = pair_masks(files)
    problems = pairs.problems(files)
    groups, notes = part_groups(list(pairs.mask_of))
    remedy = "Add it, or remove the image."
    if kind == "defect":
        remedy = "Add it (all black if good), or sort the images into good/ and defect/."
    entries = []
    for image, mask in pairs.mask_of.items():
        if mask is None:
            problems.add(image, f"the image has no mask. {remedy}")
        split = place_of(image).split or "train"
        entries.append(Entry(image, mask, group=groups.get(image, ""), split=split))
    return scan(files, entries, kind, problems, read_classes(files, kind), notes)
