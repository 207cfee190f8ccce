"""A folder per class, with or without a folder per split above."""

from __future__ import annotations

import posixpath
from collections import defaultdict

from towers.data.io.files import Files
from towers.data.io.images import IMAGE_SUFFIXES, is_image
from towers.data.io.lists import keyword
from towers.data.io.names import shared_folder
from towers.data.io.problems import some
from towers.data.layouts.folders import place_of, split_named
from towers.data.layouts.layout import FOLDERS, LAST_RESORT, Layout
from towers.data.layouts.pairing import is_photo, pair_masks
from towers.data.layouts.places import splits_among
from towers.data.scan.listing import Entry, Listing
from towers.errors import UserError

# A folder of nothing else is no class.
_NO_PICTURES = (".txt", ".csv", ".tsv", ".json", ".xml", ".yaml", ".md", ".py", ".ipynb", ".npz")
_OF_A_PROJECT = ("src", "doc", "docs", "assets", "figures", "notebooks", "scripts", "outputs")


def _fits(files: Files, kind: str) -> str:
    # Folders of parts, or images/ and masks/, are not classes. A photo in mask/ is no mask, though.
    masks = [mask for mask in pair_masks(files).masks if not mask.lower().endswith(("jpg", "jpeg"))]
    labels = [label for name, (_, label) in files.once(_filed).items() if is_image(name)]
    if all(_wraps(label, "") for label in set(labels)):
        return ""
    if not files.reading.layout and are_images_and_masks(set(labels)):
        return ""
    fits = 20 * len(masks) < len(labels) or is_photo(files, masks[0])
    return f"the images lie in the folders {some(sorted(set(labels)))}" * fits


def are_images_and_masks(folders: set[str]) -> bool:
    """Such folders are no classes, even where the names of their files do not pair."""
    places = {place_of(f"{folder}/") for folder in folders}
    is_plain = all(not place.rest and place.verdict is None for place in places)
    return is_plain and {place.holds_masks for place in places} == {False, True}


def _read_classes(files: Files, listing: Listing) -> None:
    filed = files.once(_filed)
    images = {name: place for name, place in filed.items() if is_image(name)}
    readable = set(images.values())
    for (split, label), name in {place: name for name, place in filed.items()}.items():
        if (split, label) not in readable:
            listing.problems.add(
                f"the {split} folder {label}",
                f"it holds files such as {name}, but no image ({' '.join(IMAGE_SUFFIXES)}). "
                "Convert or rename them, or move the folder away.",
            )
    labels = sorted({label for _, label in readable})
    odd = [label for label in labels if keyword(label) in _OF_A_PROJECT or _wraps(label, "")]
    if odd and listing.is_reviewed and not files.reading.layout:
        listing.problems.add(
            "",
            f"The images lie in {some(labels)}, but a folder such as {odd[0]} is seldom a class. "
            "Give the folder of the classes; or, if these are, give --layout class_folders.",
        )
    _read(files, images, listing)


def _has_one(files: Files, kind: str) -> str:
    names = [name for name in files.names if not name.lower().endswith(_NO_PICTURES)]
    folders = set(map(posixpath.dirname, names))
    fits = len(folders) == 1 and any(map(is_image, names)) and not pair_masks(files).masks
    return "all images lie in one folder" * fits


def _read_one(files: Files, listing: Listing) -> None:
    images = [name for name in files.names if is_image(name)]
    label = posixpath.basename(posixpath.dirname(images[0])) or files.root_name
    _read(files, dict.fromkeys(images, ("train", label)), listing)


def _read(files: Files, filed: dict[str, tuple[str, str]], listing: Listing) -> None:
    _refuse_inner_classes(files, filed, listing.is_reviewed and not files.reading.layout)
    train = [label for split, label in filed.values() if split == "train"]
    every = {label for _, label in filed.values()}
    listing.classes.refuse_title(*listing.classes.used_by(every))
    classes = listing.classes = listing.classes.or_named_by(train or every)
    indices = {}
    for split, label in dict.fromkeys(filed.values()):
        with listing.problems.at(f"the {split} folder {label}"):
            indices[label] = classes.index(label)
    listing.entries = [
        Entry(image, label=indices[label], split=split)
        for image, (split, label) in filed.items()
        if label in indices
    ]
    if not files.reading.layout:
        listing.presumed.update(filed)


def _filed(files: Files) -> dict[str, tuple[str, str]]:
    """The split and class of each file that lies in a class's folder and may be a picture."""
    names = [n for n in files.names if "/" in n and not n.lower().endswith(_NO_PICTURES)]
    shared = shared_folder([name for name in names if is_image(name)])
    folders = {n: n[len(shared) :].split("/")[:-1] for n in names if n.startswith(shared)}
    folders = {name: above for name, above in folders.items() if above}
    splits = splits_among(files, {above[0] for name, above in folders.items() if is_image(name)})
    # A train/ that holds images, not folders, is a class: the vehicle.
    by_split = {
        name: (split, next((f for f in above[1:-1] if not _wraps(f, above[0])), above[-1]))
        for name, above in folders.items()
        if len(above) > 1 and (split := splits.get(above[0]))
    }
    if any(map(is_image, by_split)):
        return by_split
    if all(splits.values()):
        return {}
    return {  # The splits may also lie below the classes.
        name: (next(filter(None, map(split_named, above[1:2])), "train"), above[0])
        for name, above in folders.items()
    }


def _wraps(folder: str, parent: str) -> bool:
    """Whether a folder only repeats its parent, as in train/train/cat or train/images/cat."""
    return folder == parent or place_of(f"{folder}/") == place_of("")


def _refuse_inner_classes(
    files: Files, filed: dict[str, tuple[str, str]], is_guessed: bool
) -> None:
    """In 2023/cat, 2023/dog, 2024/cat and 2024/dog, either level could be the classes."""
    start = len(shared_folder(list(filed)))
    if split_named(files.root_name) or place_of(next(iter(filed))[:start]).split:
        return  # What lies in a split's folder are classes.
    below = defaultdict[str, set[str]](set)
    for folder, label in {
        (image[start:].rpartition("/")[0], label) for image, (_, label) in filed.items()
    }:
        top, *rest = folder.split("/")
        inner = [one for one in rest if not (_wraps(one, top) or split_named(one))]
        below[label].update(inner[:1] if top == label and label not in inner else [])
    first = next(iter(below.values()))
    if is_guessed and len(below) > 1 and all(len(inner) > 1 for inner in below.values()):
        raise UserError(
            f"In {files.path}, {some(sorted(below))} each hold further folders, such as "
            f"{some(sorted(first), 3)}, so either could be the classes. If the outer ones are, "
            "give --layout class_folders. If not, give one of those as --data_dir, or list all "
            "images in a CSV whose header has image and label."
        )


LAYOUT = Layout(
    "class_folders",
    _read_classes,
    ("classification",),
    "a folder per class",
    "cat/a.jpg and dog/b.jpg, with or without train/, val/ and test/ above",
    _fits,
    FOLDERS - 2,
)
# Enough to evaluate on, though not to train on.
ONE_CLASS = Layout(
    "one_class",
    _read_one,
    ("classification",),
    "one class's folder",
    "cat/a.jpg",
    _has_one,
    LAST_RESORT,
)
