"""Images sorted into good and defective folders, with masks for any of them. Also MVTec."""

from __future__ import annotations

import posixpath
import re
from dataclasses import replace
from functools import lru_cache

from towers.data.io.files import Files
from towers.data.io.problems import some
from towers.data.layouts.folders import may_be_parts, verdict_named, words
from towers.data.layouts.layout import FOLDERS, LAST_RESORT, Layout
from towers.data.layouts.pairing import pair_masks
from towers.data.layouts.places import place_in
from towers.data.scan.listing import Entry, Listing
from towers.data.source import NO_LABEL

_PLAINLY_GOOD = re.compile(r"\b(good|ok|okay|defect ?free|no[nt]? ?defect(s|ive)?)\b")
_DENIAL = re.compile(r"\b(n|no[nt]?|ng|nok|bad|fail|defect(s|ive)?)\b")


def _fits(files: Files, kind: str) -> str:
    filed = ((image, v) for image, v in files.once(_verdicts).items() if v is not None)
    return next((f"{image} is filed as {('good', 'defective')[v]}" for image, v in filed), "")


def _is_mvtec(files: Files, kind: str) -> str:
    good = {(place_in(files, image).split, v == 0) for image, v in files.once(_verdicts).items()}
    fits = ("train", True) in good and ("train", False) not in good and ("test", False) in good
    return "train/ holds only good images, and test/ holds the defects" * fits


def _read(files: Files, listing: Listing) -> None:
    pairs, verdicts = pair_masks(files), files.once(_verdicts)
    pairs.report(listing)
    places = {image: place_in(files, image) for image in verdicts}
    listing.folders_may_be_parts = may_be_parts(list(places.values()))
    # Where only the good folder is named, its neighbours are kinds of defect.
    by_kind, kinds, goods = 1 not in verdicts.values(), set(), set()
    labelled = {n.split("/")[0] for n, v in verdicts.items() if v is not None or pairs.masks_of[n]}
    doubts = {}
    for image, verdict in verdicts.items():
        place, masks = places[image], pairs.masks_of[image]
        if place.clash:
            doubts[posixpath.dirname(image)] = place.clash
            continue
        if verdict is None and not masks:
            if place.split == "test" and not place.rest and image.split("/")[0] not in labelled:
                continue  # Test images whose labels are not public.
            if sounds_good(place.folder):
                doubts[posixpath.dirname(image)] = (
                    "its name may mean good or a kind of defect. Move its images into good/, or "
                    "rename it."
                )
                continue
            if not (by_kind and place.rest):
                listing.problems.add(
                    image, "neither a folder nor a mask says if it is good. Move it."
                )
                continue
            verdict = 1
            kinds.add(place.rest[-1])
            listing.presumed.update(() if files.reading.layout else [image])
        elif verdict == 0 and place.verdict is None and place.rest:
            goods.add(place.folder)
        label, split = NO_LABEL if verdict is None else verdict, place.split or "train"
        listing.entries.append(Entry(image, masks, label, split=split, folder=place.folder))
    for folder, doubt in doubts.items():
        listing.problems.add(folder, doubt)
    for folders, meaning in ((kinds, "defective"), (goods, "good")):
        if folders:
            names = some(sorted(folders))
            listing.notes.append(f"Images without a mask in {names} count as {meaning}.")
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
    places = {image: place_in(files, image) for image in pairs.masks_of}
    verdicts = {image: place.verdict for image, place in places.items()}
    if set(verdicts.values()) == {None}:
        return verdicts
    unsaid = [image for image, v in verdicts.items() if v is None and not pairs.masks_of[image]]
    return verdicts | {image: 0 for image in unsaid if means_good(places[image].folder)}


@lru_cache(maxsize=4096)
def means_good(folder: str) -> bool:
    """As good_2024 and defect_free_night do. In normal_wear, the word may mean something else."""
    phrase = _phrase(folder)
    is_denied = _DENIAL.search(_PLAINLY_GOOD.sub(" ", phrase))
    return verdict_named(phrase) == 0 or bool(_PLAINLY_GOOD.search(phrase) and not is_denied)


def sounds_good(folder: str) -> bool:
    phrase = _phrase(folder)
    has_word = _PLAINLY_GOOD.search(phrase) or 0 in map(verdict_named, phrase.split())
    return bool(has_word) and not re.search(r"\b(no[nt]?) (good|ok|okay|normal)\b", phrase)


def _phrase(folder: str) -> str:
    return " ".join(words(re.sub(r"\d", " ", folder)))


def _has_only_images(files: Files, kind: str) -> str:
    """Named by --layout, it takes any folders."""
    images = pair_masks(files).masks_of
    is_plain = files.reading.good_only and not any("/" in image for image in images)
    is_wanted = is_plain or files.reading.layout == ALL_GOOD.name
    return "the model learns from good parts, and nothing labels these" * bool(images and is_wanted)


def _read_as_good(files: Files, listing: Listing) -> None:
    for image in pair_masks(files).masks_of:
        listing.add(image, label="good", split=place_in(files, image).split or "train")
    if not files.reading.layout:
        listing.presumed.update(pair_masks(files).masks_of)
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
