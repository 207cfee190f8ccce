"""Every image has a mask, beside it or in a parallel folder. KolektorSDD and KolektorSDD2."""

from __future__ import annotations

import posixpath

from towers.data.layouts.folders import Pairs, pair_masks, part_groups, place_of, split_named
from towers.data.reading.classes import Classes
from towers.data.reading.files import Files
from towers.data.reading.lists import decode_text
from towers.data.reading.problems import Problems
from towers.data.scan import Entry, scan
from towers.data.source import Dataset


def masks_beside(files: Files, kind: str) -> bool:
    masks = pair_masks(files).masks
    return bool(masks) and not any(place_of(mask).holds_masks for mask in masks)


def masks_apart(files: Files, kind: str) -> bool:
    return any(place_of(mask).holds_masks for mask in pair_masks(files).masks)


def read(files: Files, kind: str, classes: Classes) -> Dataset:
    pairs = pair_masks(files)
    problems = pairs.problems(files)
    groups, notes = part_groups(list(pairs.mask_of))
    remedy = "Add it, or remove the image."
    if kind == "defect":
        remedy = "Add it (all black if good), or sort the images into good/ and defect/."
    entries = []
    listed = _listed_splits(files, pairs, problems)
    for image, mask in pairs.mask_of.items():
        split = listed.get(image) if listed else place_of(image).split or "train"
        if split is None:
            continue
        if mask is None:
            problems.add(image, f"the image has no mask. {remedy}")
        entries.append(Entry(image, mask, group=groups.get(image, ""), split=split))
    return scan(files, entries, kind, problems, classes, notes)


def _listed_splits(files: Files, pairs: Pairs, problems: Problems) -> dict[str, str]:
    """Each image's split, where train.txt and val.txt hold bare names, as in Pascal VOC."""
    lists = {n: s for n in files.names if n.endswith(".txt") and (s := split_named(_stem(n)))}
    lists = {n: s for n, s in lists.items() if "segmentation" in n.lower()} or lists
    masked = [image for image, mask in pairs.mask_of.items() if mask]
    by_stem = {_stem(image): image for image in masked}
    if "train" not in lists.values() or len(by_stem) < len(masked):
        return {}
    splits: dict[str, str] = {}
    for name, split in lists.items():
        lines = enumerate(decode_text(files.read(name), name).split("\n"), 1)
        rows = {number: line.strip() for number, line in lines if line.strip()}
        images = {n: by_stem.get(row) or by_stem.get(_stem(row)) for n, row in rows.items()}
        if not any(images.values()):  # Such as a test list, whose masks are not public.
            files.opened.discard(name)
            continue
        for number, image in images.items():
            if image is None:
                what = f"{rows[number]} is no image with a mask. Add them, or remove the line."
                problems.add(f"{name}, line {number}", what)
            elif splits.setdefault(image, split) != split:
                problems.add(f"{name}, line {number}", f"{image} is in two splits. Keep one.")
    return splits


def _stem(name: str) -> str:
    return posixpath.splitext(posixpath.basename(name))[0]
