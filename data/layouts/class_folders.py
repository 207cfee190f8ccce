"""A folder per class, with or without a folder per split above."""

from __future__ import annotations

from towers.data.class_lists import read_classes
from towers.data.files import Files, shared_folder
from towers.data.images import is_image
from towers.data.layouts.folders import pair_masks, split_named
from towers.data.problems import Problems, some
from towers.data.scan import Entry, scan
from towers.data.source import Dataset


def matches(files: Files, kind: str) -> bool:
    # Folders of parts, or images/ and masks/, are not classes. A JPEG in mask/ is a photo, though.
    masks = [mask for mask in pair_masks(files).masks if not mask.lower().endswith(("jpg", "jpeg"))]
    filed = _filed(files)
    return bool(filed) and 20 * len(masks) < len(filed)


def read(files: Files, kind: str) -> Dataset:
    filed = _filed(files)
    train = [label for split, label in filed.values() if split == "train"]
    classes = read_classes(files, kind).or_named_by(train or [label for _, label in filed.values()])
    problems, indices = Problems(files.path), {}
    for split, label in dict.fromkeys(filed.values()):
        with problems.at(f"the {split} folder {label}"):
            indices[label] = classes.index(label)
    entries = [
        Entry(image, label=indices[label], split=split)
        for image, (split, label) in filed.items()
        if label in indices
    ]
    loose = [name for name in files.names if is_image(name) and name not in filed]
    notes = [f"Images outside the class folders are not used: {some(loose, 3)}."] if loose else []
    return scan(files, entries, kind, problems, classes, notes)


def _filed(files: Files) -> dict[str, tuple[str, str]]:
    """The split and class of each image that lies in a class's folder."""
    images = [name for name in files.names if is_image(name) and "/" in name]
    start = len(shared_folder(images))
    folders = {image: image[start:].split("/")[:-1] for image in images}
    # A train/ that holds images, not folders, is a class: the vehicle.
    by_split = {
        image: (split, above[1])
        for image, above in folders.items()
        if len(above) > 1 and (split := split_named(above[0]))
    }
    plain = {image: ("train", above[0]) for image, above in folders.items() if above}
    return by_split or ({} if all(split_named(label) for _, label in plain.values()) else plain)
