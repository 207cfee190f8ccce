"""Images with masks, beside them or in a parallel folder. KolektorSDD and KolektorSDD2."""

from __future__ import annotations

from towers.data.io.files import Files
from towers.data.io.problems import BadFile
from towers.data.layouts.annotations.voc import heed_boxes
from towers.data.layouts.folders import may_be_parts
from towers.data.layouts.layout import FOLDERS, Layout
from towers.data.layouts.name_lists import listed_splits, lists_of_names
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
    pairs.report(listing)
    listing.folders_may_be_parts = may_be_parts([place_in(files, n) for n in pairs.masks_of])
    masked = [image for image, masks in pairs.masks_of.items() if masks]
    listed = listed_splits(files, masked, listing)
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
            listing.presumed.update(() if masks else [image])
    heed_boxes(files, listing)


def mostly_unmasked(files: Files) -> bool:
    """As where only defects have masks. Lists and test folders leave images unmasked too."""
    masks_of = pair_masks(files).masks_of
    splits = {place_in(files, image).split for image, masks in masks_of.items() if masks}
    masked = [bool(m) for image, m in masks_of.items() if place_in(files, image).split in splits]
    return 2 * sum(masked) <= len(masked) and not lists_of_names(files)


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
