"""Images sorted into good and defective folders, with masks for any of them. Also MVTec."""

from __future__ import annotations

from dataclasses import replace

from towers.data.layouts.folders import folder_of, may_be_parts, place_of, verdict_named
from towers.data.layouts.layout import FOLDERS, Layout
from towers.data.layouts.pairing import pair_masks
from towers.data.listing import Entry, Listing
from towers.data.reading.files import Files
from towers.data.reading.problems import some
from towers.data.source import NO_LABEL


def _fits(files: Files, kind: str) -> str:
    filed = ((image, v) for image, v in _verdicts(files).items() if v is not None)
    return next((f"{image} is filed as {('good', 'defective')[v]}" for image, v in filed), "")


def _is_mvtec(files: Files, kind: str) -> str:
    good = {(place_of(image).split, verdict == 0) for image, verdict in _verdicts(files).items()}
    fits = ("train", True) in good and ("train", False) not in good and ("test", False) in good
    return "train/ holds only good images, and test/ holds the defects" * fits


def _read(files: Files, listing: Listing) -> None:
    pairs, verdicts = pair_masks(files), _verdicts(files)
    pairs.report(listing.problems)
    listing.folders_may_be_parts = may_be_parts(list(verdicts))
    # Where only the good folder is named, its neighbours are kinds of defect.
    by_kind, kinds = 1 not in verdicts.values(), set()
    for image, verdict in verdicts.items():
        place, masks = place_of(image), pairs.masks_of[image]
        if verdict is None and not masks:
            if not (by_kind and place.rest):
                listing.problems.add(
                    image, "neither a folder nor a mask says if it is good. Move it."
                )
                continue
            verdict = 1
            kinds.add(place.rest[-1])
        label, split = NO_LABEL if verdict is None else verdict, place.split or "train"
        listing.entries.append(Entry(image, masks, label, split=split, folder=folder_of(image)))
    if kinds:
        listing.notes.append(f"Images without a mask in {some(sorted(kinds))} count as defective.")
    if not any(place_of(f"{files.root_name}/{image}").verdict is not None for image in verdicts):
        listing.notes.append("All images count as good, since the model learns from good parts.")
    if _is_mvtec(files, listing.kind) and not files.reading.good_only:
        split_anew(listing)


def split_anew(listing: Listing) -> None:
    """For a model that learns from defects, on data that keeps all of them for the test."""
    listing.entries = [replace(entry, split="train") for entry in listing.entries]
    listing.notes.append(
        "The data has no defect under train/, so it is split anew by seed. "
        "Its figures are not comparable with published ones."
    )


def _verdicts(files: Files) -> dict[str, int | None]:
    pairs = pair_masks(files)
    if not pairs.masks and not any("/" in image for image in pairs.masks_of):
        # A lone good/ looks like a wrapping folder. A model of good parts takes any lone folder.
        verdict = verdict_named(files.root_name)
        is_good = verdict is None and files.reading.good_only
        return dict.fromkeys(pairs.masks_of, 0 if is_good else verdict)
    return {image: place_of(image).verdict for image in pairs.masks_of}


MVTEC = Layout(
    "mvtec",
    _read,
    ("defect",),
    "MVTec",
    "train/good/, test/good/, test/<defect>/ and ground_truth/<defect>/",
    _is_mvtec,
)
LAYOUT = Layout(
    "good_defect",
    _read,
    ("defect",),
    "good and defect folders",
    "good/a.jpg and defect/b.jpg, and masks/b.png for any that have a mask",
    _fits,
    FOLDERS - 1,
)
