"""What a folder says once the folders around it are known."""

from __future__ import annotations

import posixpath
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import replace
from itertools import accumulate

from towers.data.io.files import Files
from towers.data.layouts.folders import Place, loose_split, place_of, split_named


def place_in(files: Files, name: str) -> Place:
    return files.once(settled).get(name.rpartition("/")[0]) or place_of(name)


def splits_among(files: Files, folders: Collection[str]) -> dict[str, str | None]:
    """The split of each folder. "seg_train" is one beside "val2017"; "toy_train" alone is not."""
    within = {folder: loose_split(folder) or split_named(folder) for folder in folders}
    named = [split for split in within.values() if split]
    if len(set(named)) > 1 and 2 * len(named) > len(folders):
        return within
    return {folder: split_named(folder) for folder in folders}


def settled(files: Files) -> dict[str, Place]:
    """By folder: with splits whose names have further words, and with verdicts that clash."""
    with_images = {name.rpartition("/")[0] for name in files.images}
    paths = with_images | {name.rpartition("/")[0] for name in files.others}
    splits, clashes = _split_folders(files, paths, with_images), _clashes(with_images)
    places = {}
    for path in paths:
        folders = (splits.get(above) or posixpath.basename(above) for above in _down_to(path))
        place = place_of("/".join([*folders, ""]))
        places[path] = replace(place, clash=clashes.get(path, ""))
    return places


def _down_to(path: str) -> list[str]:
    return list(accumulate(path.split("/"), posixpath.join)) if path else []


def _alone(path: str) -> Place:
    return place_of(f"{posixpath.basename(path)}/")


def _split_folders(
    files: Files, paths: Iterable[str], with_images: Iterable[str]
) -> dict[str, str | None]:
    """Folders such as masks/ or docs/ do not count against those beside them."""
    pictured = {above for path in with_images for above in _down_to(path)}
    beside = defaultdict(set)
    for path in {above for inner in paths for above in _down_to(inner)}:
        parent, folder = posixpath.split(path)
        place = _alone(path)
        is_rival = path in pictured and (place.rest or place.verdict is not None)
        if loose_split(folder) or place.split or is_rival:
            beside[parent].add(folder)
    return {
        path: split
        for parent, folders in beside.items()
        for folder, split in splits_among(files, folders).items()
        if _alone(path := posixpath.join(parent, folder)).rest
    }


def _clashes(paths: Iterable[str]) -> dict[str, str]:
    """A folder such as defects/ may only wrap good/ and bad/. Any other must not be overruled."""
    chains = {p: [f for f in _down_to(p) if _alone(f).verdict is not None] for p in paths}
    beside: dict[str, set[int | None]] = defaultdict(set)
    below: dict[str, set[int | None]] = defaultdict(set)
    for chain in chains.values():
        for depth, folder in enumerate(chain):
            beside[posixpath.dirname(folder)].add(_alone(folder).verdict)
            below[folder].update(_alone(inner).verdict for inner in chain[depth + 1 :])
    outermost = {chain[0] for chain in chains.values() if chain}
    around_all = outermost if len({_alone(folder).verdict for folder in outermost}) == 1 else set()

    def wraps(folder: str) -> bool:
        is_alone = len(beside[posixpath.dirname(folder)]) == 1
        return is_alone and (len(below[folder]) == 2 or folder in around_all)

    return {
        path: f"of the folders {posixpath.basename(outer)} and {posixpath.basename(chain[-1])}, "
        "one means good and the other defective. Rename the one that is no verdict."
        for path, chain in chains.items()
        for outer in chain[:-1]
        if _alone(outer).verdict != _alone(chain[-1]).verdict and not wraps(outer)
    }
