"""Recognises how a data set is laid out, and reads it."""

from __future__ import annotations

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from towers.data.layouts import class_folders, listed, packed, paired, records, verdicts
from towers.data.reading import storage
from towers.data.reading.class_lists import read_classes
from towers.data.reading.classes import Classes
from towers.data.reading.files import Files
from towers.data.reading.images import IMAGE_SUFFIXES, is_image
from towers.data.reading.problems import some
from towers.data.source import Dataset
from towers.errors import UserError

KINDS = ("defect", "classification", "segmentation")


@dataclass(frozen=True)
class Layout:
    name: str
    example: str
    kinds: tuple[str, ...]  # The likeliest first.
    matches: Callable[[Files, str], bool]
    read: Callable[[Files, str, Classes], Dataset]


# The first match wins, so layouts that say more about themselves come first.
LAYOUTS = (
    Layout(
        "TFRecords",
        "train-00000-of-00013, validation-00000-of-00002, as `towers prepare` writes them",
        KINDS,
        records.matches,
        records.read,
    ),
    Layout(
        "a list per split",
        "train.txt and val.txt, or train_set.csv and eval_set.csv, with rows of `image label` "
        "or `image mask`",
        ("classification", "segmentation", "defect"),
        listed.per_split,
        listed.read,
    ),
    Layout(
        "one CSV",
        "columns image, label or mask or both, and optionally group and split",
        KINDS,
        listed.single,
        listed.read,
    ),
    Layout(
        "IDX files",
        "train-images-idx3-ubyte and train-labels-idx1-ubyte, gzipped or not",
        ("classification",),
        packed.has_idx,
        packed.read_idx,
    ),
    Layout(
        "MVTec",
        "train/good/, test/good/, test/<defect>/ and ground_truth/<defect>/",
        ("defect",),
        verdicts.is_mvtec,
        verdicts.read,
    ),
    Layout(
        "good and defect folders",
        "good/a.jpg and defect/b.jpg, and masks/b.png for any that have a mask",
        ("defect",),
        verdicts.matches,
        verdicts.read,
    ),
    Layout(
        "a folder per class",
        "cat/a.jpg and dog/b.jpg, with or without train/, val/ and test/ above",
        ("classification",),
        class_folders.matches,
        class_folders.read,
    ),
    Layout(
        "image and mask folders",
        "images/a.jpg with masks/a.png",
        ("segmentation", "defect"),
        paired.masks_apart,
        paired.read,
    ),
    Layout(
        "masks beside images",
        "a.jpg with a_label.bmp, a_GT.png, a_mask.png or a.png, at any depth",
        ("defect", "segmentation"),
        paired.masks_beside,
        paired.read,
    ),
    Layout(
        "NumPy archive",
        "an .npz with x_train, y_train, x_test and y_test",
        ("classification",),
        packed.has_npz,
        packed.read_npz,
    ),
)
# Enough to evaluate on, though not to train on.
_ONE_CLASS = Layout(
    "one class's folder",
    "cat/a.jpg",
    ("classification",),
    class_folders.has_one_class,
    class_folders.read_one_class,
)


def open_dataset(
    path: str | os.PathLike[str], kind: str, classes: Sequence[str] | None = None
) -> Dataset:
    """Reads a folder or zip as data of one of the KINDS, and checks every file in it.

    `classes` are a trained run's class names, for data that the run is evaluated on. The data
    may lack some or order them otherwise; its samples get the run's indices.
    """
    if kind not in KINDS:
        raise UserError(f"No reader knows {kind!r} data. The kinds are {', '.join(KINDS)}.")
    files = _open_files(path, [kind])
    for layout in (*LAYOUTS, _ONE_CLASS) if classes else LAYOUTS:
        if kind in layout.kinds and layout.matches(files, kind):
            files.opened.clear()  # Recognising a layout reads files that it may not use.
            known = replace(read_classes(files, kind), expected=tuple(classes or ()))
            dataset = layout.read(files, kind, known)
            notes = tuple(dict.fromkeys([*dataset.notes, *_unused(files)]))
            return replace(dataset, name=_short_name(files.path), layout=layout.name, notes=notes)
    found = _contents(files)
    if guess := _guess(files):
        found = f"It looks like {guess[0]} data ({guess[1].name}), which needs another --model."
    found = " ".join([found, *listed.passed_over(files)])
    raise UserError(f"No {kind} data was found in {files.path!r}. {found} {_understood([kind])}")


def guess_kind(path: str | os.PathLike[str]) -> str:
    """The kind of data that a folder or zip most likely holds."""
    files = _open_files(path, KINDS)
    if guess := _guess(files):
        return guess[0]
    raise UserError(f"No data was found in {files.path!r}. {_contents(files)} {_understood(KINDS)}")


def _open_files(path: str | os.PathLike[str], kinds: Sequence[str]) -> Files:
    path = os.path.expanduser(path)
    if not storage.exists(path):
        raise UserError(f"The data path {path!r} does not exist. {_understood(kinds)}")
    files = Files(path)
    if not files.names:
        raise UserError(f"The data path {path!r} holds no files. {_understood(kinds)}")
    return files


def _guess(files: Files) -> tuple[str, Layout] | None:
    fits = ((kind, one) for one in LAYOUTS for kind in one.kinds if one.matches(files, kind))
    kind, layout = next(fits, ("", None))
    if layout and kind == "defect" and "segmentation" in layout.kinds:
        with suppress(UserError):  # A verdict has two classes, so a longer list means otherwise.
            many = len(read_classes(files, "segmentation").names) > 2
            kind = "segmentation" if many and layout.matches(files, "segmentation") else kind
    return (kind, layout) if layout else None


def _unused(files: Files) -> list[str]:
    """A note on every file that the layout did not read, so that none is dropped silently."""
    by_suffix = defaultdict(list)
    for name in files.names:
        if name not in files.opened:
            by_suffix[posixpath.splitext(name)[1].lower() or "without a suffix"].append(name)
    parts = [f"{len(names)} {suffix} ({some(names, 2)})" for suffix, names in by_suffix.items()]
    return [f"Files that are not used: {'; '.join(parts)}."] if parts else []


def _contents(files: Files) -> str:
    if all(is_image(name) and "/" not in name for name in files.names):
        return f"It holds only the images of {files.root_name!r}, without masks or a second class."
    return f"It holds {some(sorted({''.join(name.partition('/')[:2]) for name in files.names}))}."


def _understood(kinds: Sequence[str]) -> str:
    lines = [f"  {one.name}: {one.example}" for one in LAYOUTS if set(kinds) & set(one.kinds)]
    images = f"Images are files that end in {' '.join(IMAGE_SUFFIXES)}."
    return "\n".join(["Give a folder or zip in one of these layouts:", *lines, images])


def _short_name(path: str) -> str:
    name = os.path.basename(path.rstrip("/") if storage.is_url(path) else os.path.abspath(path))
    if not storage.is_folder(path):
        name = os.path.splitext(name)[0]
    return re.sub(r"[^\w.]+", "-", name).strip("-.")[:40] or "data"
