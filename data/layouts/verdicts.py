"""Images sorted into good and defective folders, with masks for any of them. Also MVTec."""

from __future__ import annotations

from dataclasses import replace

from towers.data.layouts.folders import folder_of, may_be_parts, place_of, verdict_named
from towers.data.layouts.layout import FOLDERS, LAST_RESORT, Layout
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
        # A lone good/ looks like a wrapping folder.
        return dict.fromkeys(pairs.masks_of, verdict_named(files.root_name))
    return {image: place_of(image).verdict for image in pairs.masks_of}


def _has_only_images(files: Files, kind: str) -> str:
    """Named by --layout, it takes any folders."""
    images = pair_masks(files).masks_of
    is_plain = files.reading.good_only and not any("/" in image for image in images)
    is_wanted = is_plain or files.reading.layout == ALL_GOOD.name
    return "the model learns from good parts, and nothing labels these" * bool(images and is_wanted)


def _read_as_good(files: Files, listing: Listing) -> None:
    for image in pair_masks(files).masks_of:
        listing.add(image, label="good", split=place_of(image).split or "train")
    listing.notes.append("All images count as good.")


ALL_GOOD = Layout(
    "all_good",
    _read_as_good,
    ("defect",),
    "good images only",
    "a.jpg and b.jpg, for a model that learns from good parts",
    _has_only_images,
    LAST_RESORT,
)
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
