"""Lists of bare names that give the splits, as in Pascal VOC's ImageSets/."""

from __future__ import annotations

import posixpath
from collections.abc import Sequence

from towers.data.io.files import Files
from towers.data.io.lists import keyword, unquote
from towers.data.io.problems import BadFile
from towers.data.layouts.folders import split_named
from towers.data.scan.listing import Listing


def listed_splits(files: Files, images: Sequence[str], listing: Listing) -> dict[str, str]:
    """Each image's split, where train.txt and val.txt hold bare names, as in Pascal VOC."""
    lists, problems = lists_of_names(files), listing.problems
    by_stem = {_stem(image): image for image in images}
    if "train" not in lists.values() or len(by_stem) < len(images):
        return {}
    splits: dict[str, str] = {}
    for name, split in lists.items():
        lines = enumerate((line.strip(",; \t") for line in files.text(name).split("\n")), 1)
        rows = {number: unquote(line).replace("\\", "/") for number, line in lines if line}
        found = {n: by_stem.get(row) or by_stem.get(_stem(row)) for n, row in rows.items()}
        if not any(found.values()):  # Such as a test list, whose masks are not public.
            continue
        listing.used.add(name)
        for number, image in found.items():
            if image is None:
                what = f"{rows[number]} is no image with a mask. Add them, or remove the line."
                problems.record(f"{name}, line {number}", BadFile(what))
            elif _is_trainval(name) and splits.get(image) == "val":
                continue
            elif splits.setdefault(image, split) != split:
                problems.add(f"{name}, line {number}", f"{image} is in two splits. Keep one.")
    return splits


def lists_of_names(files: Files) -> dict[str, str]:
    """Failing a train.txt, training takes what val.txt leaves of trainval.txt."""
    lists = {n: s for n in files.others if n.endswith(".txt") and (s := split_named(_stem(n)))}
    lists = {n: s for n, s in lists.items() if "segmentation" in n.lower()} or lists
    joint = [name for name in files.others if name.endswith(".txt") and _is_trainval(name)]
    folders = set(map(posixpath.dirname, lists))
    joint = [name for name in joint if posixpath.dirname(name) in folders]
    return lists if "train" in lists.values() else lists | dict.fromkeys(joint, "train")


def _is_trainval(name: str) -> bool:
    return keyword(_stem(name)) in ("trainval", "trainvalid")


def _stem(name: str) -> str:
    return posixpath.splitext(posixpath.basename(name))[0]
