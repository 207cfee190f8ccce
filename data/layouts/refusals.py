"""Says what was found where no layout fits."""

from __future__ import annotations

import posixpath
from collections import Counter
from collections.abc import Sequence

from towers.data.io.files import Files
from towers.data.io.images import IMAGE_SUFFIXES, OTHER_PICTURES
from towers.data.io.problems import Problems, few, some
from towers.data.layouts import class_folders
from towers.data.layouts.layout import Layout
from towers.data.layouts.pairing import pair_masks
from towers.data.layouts.review.accounting import account
from towers.data.scan.classes import Classes
from towers.data.scan.listing import Entry, Listing

_MODELS = {"defect": "segdecnet", "classification": "resnet18", "segmentation": "unet"}
_SIMPLEST = {
    "defect": "sort the images into good/ and defect/",
    "classification": "sort the images into a folder for each class",
    "segmentation": "put the images into images/ and their masks into masks/",
}


def contents(files: Files) -> str:
    folders = sorted({posixpath.dirname(name) for name in files.images})
    where = f" in {some((f'{folder}/' for folder in folders if folder), 4)}" if any(folders) else ""
    suffixes = Counter(posixpath.splitext(name)[1].lower() or "no suffix" for name in files.others)
    others = some((f"{count} {suffix}" for suffix, count in suffixes.most_common()), 4)
    return f"It holds {len(files.images)} images{where}" + (
        f", and other files: {others}." if others else "."
    )


def what_was_found(
    files: Files, kinds: Sequence[str], other: tuple[str, Layout] | None = None
) -> str:
    """`other` is the kind and the layout of data that it does hold."""
    unread = [] if other and other[1] is not class_folders.LAYOUT else _unread(files)
    if other and not unread:
        kind, layout = other
        advice = f"It looks like {kind} data ({layout.title}). Give --model {_MODELS[kind]}."
        if "defect" in kinds and kind == "classification":
            advice += " Or, if one class is that of the good parts, call it good."
        return advice
    strays = [f"{mask}: {why}" for mask, why in pair_masks(files).strays.items()]
    if lines := [*unread, *strays[:2], *files.remarks.values()]:
        return "\n  ".join([contents(files), *few(lines)])
    if not files.images or files.with_suffix(*OTHER_PICTURES):
        return f"{contents(files)} Only these are read as images: {' '.join(IMAGE_SUFFIXES)}."
    ways = [*(_SIMPLEST[kind] for kind in kinds[:2]), "add a labelling tool's export"]
    if "defect" in kinds:
        ways.append("train with --pretrained auto if all are good")
    return f"{contents(files)} Nothing labels them. Either {', or '.join(ways)} (docs/data.md)."


def _unread(files: Files) -> list[str]:
    """As if nothing were known of any image."""
    images, problems = pair_masks(files).masks_of, Problems("", skip_bad=True)
    listing = Listing("defect", files, Classes(), problems, [Entry(image) for image in images])
    listing.presumed.update(images)
    account(files, listing, "")
    return problems.skipped
