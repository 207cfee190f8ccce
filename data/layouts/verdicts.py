"""Images sorted into good and defective folders, with masks for any of them. Also MVTec."""

from __future__ import annotations

from dataclasses import replace

from towers.data.layouts.folders import pair_masks, part_groups, place_of, verdict_named
from towers.data.reading.classes import Classes
from towers.data.reading.files import Files
from towers.data.reading.problems import some
from towers.data.scan import Entry, scan
from towers.data.source import NO_LABEL, Dataset


def matches(files: Files, kind: str) -> bool:
    return any(verdict is not None for verdict in _verdicts(files).values())


def is_mvtec(files: Files, kind: str) -> bool:
    """Whether all training images are good and the defects lie in other splits."""
    good = {(place_of(image).split, verdict == 0) for image, verdict in _verdicts(files).items()}
    return ("train", True) in good and ("train", False) not in good and ("test", False) in good


def read(files: Files, kind: str, classes: Classes) -> Dataset:
    pairs, verdicts = pair_masks(files), _verdicts(files)
    problems = pairs.problems(files)
    groups, notes = part_groups(list(verdicts))
    # Where only the good folder is named, its neighbours are kinds of defect.
    by_kind = 1 not in verdicts.values()
    entries, kinds = [], set()
    for image, verdict in verdicts.items():
        place, mask = place_of(image), pairs.mask_of[image]
        if verdict is None and mask is None:
            if not (by_kind and place.rest):
                problems.add(image, "neither a folder nor a mask says if it is good. Move it.")
                continue
            verdict = 1
            kinds.add(place.rest[-1])
        label = NO_LABEL if verdict is None else verdict
        entries.append(Entry(image, mask, label, groups.get(image, ""), place.split or "train"))
    if kinds:
        notes.append(f"Images without a mask in {some(sorted(kinds))} count as defective.")
    if is_mvtec(files, kind):
        entries = [replace(entry, split="train") for entry in entries]
        notes.append(
            "The data has no defect under train/, so it is split anew by seed. "
            "Its figures are not comparable with published ones."
        )
    return scan(files, entries, kind, problems, classes, notes)


def _verdicts(files: Files) -> dict[str, int | None]:
    pairs = pair_masks(files)
    if not pairs.masks and not any("/" in image for image in pairs.mask_of):
        # A lone good/ looks like a wrapping folder. Reading it tells the user what is missing.
        return dict.fromkeys(pairs.mask_of, verdict_named(files.root_name))
    return {image: place_of(image).verdict for image in pairs.mask_of}
