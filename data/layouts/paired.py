"""Images with masks, beside them or in a parallel folder. KolektorSDD and KolektorSDD2."""

from __future__ import annotations

import posixpath
from collections.abc import Sequence

from towers.data.io.files import Files
from towers.data.io.lists import keyword, unquote
from towers.data.io.problems import BadFile, Problems
from towers.data.layouts.folders import may_be_parts, split_named
from towers.data.layouts.layout import FOLDERS, Layout
from towers.data.layouts.pairing import pair_masks
from towers.data.layouts.places import place_in
from towers.data.scan.listing import Entry, Listing


def _beside(files: Files, kind: str) -> str:
    return "" if pair_masks(files).apart else _first_pair(files)


def _apart(files: Files, kind: str) -> str:
    return _first_pair(files) if pair_masks(files).apart else ""


def _first_pair(files: Files) -> str:
    pairs = pair_masks(files).masks_of.items()
    return next((f"{masks[0]} is the mask of {image}" for image, masks in pairs if masks), "")


def read(files: Files, listing: Listing) -> None:
    pairs = pair_masks(files)
    pairs.report(listing.problems)
    listing.folders_may_be_parts = may_be_parts([place_in(files, n) for n in pairs.masks_of])
    masked = [image for image, masks in pairs.masks_of.items() if masks]
    listed = listed_splits(files, masked, listing.problems)
    for image, masks in pairs.masks_of.items():
        place = place_in(files, image)
        split = listed.get(image) if listed else place.split or "train"
        if split and not masks and listing.kind != "defect":
            missing = BadFile(
                "the image has no mask. Add it, or remove the image. If it is a good part, read "
                "the data as defects, with --kind defect or a model for those."
            )
            listing.problems.record(image, missing)
        elif split:
            listing.entries.append(Entry(image, masks, split=split, folder=place.folder))


def listed_splits(files: Files, images: Sequence[str], problems: Problems) -> dict[str, str]:
    """Each image's split, where train.txt and val.txt hold bare names, as in Pascal VOC."""
    lists = lists_of_names(files)
    by_stem = {_stem(image): image for image in images}
    if "train" not in lists.values() or len(by_stem) < len(images):
        return {}
    splits: dict[str, str] = {}
    for name, split in lists.items():
        lines = enumerate((line.strip(",; \t") for line in files.text(name).split("\n")), 1)
        rows = {number: unquote(line).replace("\\", "/") for number, line in lines if line}
        found = {n: by_stem.get(row) or by_stem.get(_stem(row)) for n, row in rows.items()}
        if not any(found.values()):  # Such as a test list, whose masks are not public.
            files.opened.discard(name)
            continue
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
    lists = {n: s for n in files.names if n.endswith(".txt") and (s := split_named(_stem(n)))}
    lists = {n: s for n, s in lists.items() if "segmentation" in n.lower()} or lists
    joint = [name for name in files.names if name.endswith(".txt") and _is_trainval(name)]
    folders = set(map(posixpath.dirname, lists))
    joint = [name for name in joint if posixpath.dirname(name) in folders]
    return lists if "train" in lists.values() else lists | dict.fromkeys(joint, "train")


def _is_trainval(name: str) -> bool:
    return keyword(_stem(name)) in ("trainval", "trainvalid")


def mostly_unmasked(files: Files) -> bool:
    """As where only defects have masks. Lists and test folders leave images unmasked too."""
    masks_of = pair_masks(files).masks_of
    splits = {place_in(files, image).split for image, masks in masks_of.items() if masks}
    masked = [bool(m) for image, m in masks_of.items() if place_in(files, image).split in splits]
    return 2 * sum(masked) <= len(masked) and not lists_of_names(files)


def _stem(name: str) -> str:
    return posixpath.splitext(posixpath.basename(name))[0]


APART = Layout(
    "mask_folders",
    read,
    ("segmentation", "defect"),
    "image and mask folders",
    "images/a.jpg with masks/a.png",
    _apart,
    FOLDERS - 3,
)
BESIDE = Layout(
    "masks_beside",
    read,
    ("defect", "segmentation"),
    "masks beside images",
    "a.jpg with a_label.bmp, a_GT.png, a_mask.png or a.png, at any depth",
    _beside,
    FOLDERS - 3,
)
