"""YOLO's text file for each image, with boxes or polygons, and the data.yaml that names them."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Mapping
from itertools import islice
from typing import Any

import numpy as np

from towers.data.io.documents import parse_yaml
from towers.data.io.files import Files
from towers.data.io.lists import unquote, whole_number
from towers.data.io.problems import naming, some
from towers.data.io.shapes import Drawing, Shape, numbers_of
from towers.data.layouts.annotations import collecting as annotated
from towers.data.layouts.annotations.finding import image_of, namesakes, split_of
from towers.data.layouts.folders import split_named, stem_of
from towers.data.layouts.formats import format_of, layout_of
from towers.data.layouts.layout import WRITTEN, Layout
from towers.data.scan.listing import Listing
from towers.errors import UserError

_MOST_SNIFFED = 200
_MOST_NUMBERED = 10_000
_SAME_BOX = 0.7  # The IoU from which a line's first four numbers are the box of its polygon.


def _fits(files: Files, kind: str) -> str:
    names = files.once(_label_files)
    if files.chosen and not files.chosen.lower().endswith((".yaml", ".yml")):
        return ""
    filled = islice((name for name in names if files.size(name)), _MOST_SNIFFED)
    formats = {name: format_of(files, name) for name in filled}
    if own := next((n for n, one in formats.items() if one and one.layout == "yolo"), ""):
        return f"{own} holds the boxes or polygons of an image"
    has_names = names and not any(formats.values()) and _settings_files(files)
    return f"{has_names[0]} names the classes of labels such as {names[0]}" if has_names else ""


def _label_files(files: Files) -> list[str]:
    """Those called like an image, and the others in a folder named labels."""
    return [
        name
        for name in files.with_suffix(".txt")
        if namesakes(files, name)
        or (
            "labels" in name.lower().split("/")
            and stem_of(name) not in ("classes", "labels")
            and not split_named(stem_of(name))
        )
    ]


def _settings_files(files: Files) -> list[str]:
    """The likeliest first."""
    names = [name for name in files.with_suffix(".yaml", ".yml") if files.chosen in (None, name)]
    names = [name for name in names if layout_of(files, name) == "yolo"]
    return sorted(names, key=lambda name: (stem_of(name) != "data", name.count("/"), name))


def _settings(files: Files, listing: Listing) -> tuple[str, dict[str, Any]]:
    """Several files must say the same."""
    read: dict[str, dict[str, Any]] = {}
    for name in _settings_files(files):
        with naming(name):
            read[name] = parse_yaml(files.text(name))
            if not isinstance(read[name], dict):
                raise UserError("it holds no table of settings. Write names: [crack, pit].")
    listing.used.update(read)
    file, first = next(iter(read.items()), ("", {}))
    keys = ("names", "path", "train", "val", "test")
    rivals = [n for n, one in read.items() if any(one.get(k) != first.get(k) for k in keys)]
    if rivals and listing.is_reviewed:
        raise UserError(
            f"{file} and {some(rivals)} give different classes or splits. Keep one, or give that "
            "file itself as --data_dir."
        )
    return file, first


def _read(files: Files, listing: Listing) -> None:
    file, settings = _settings(files, listing)
    names = dict(enumerate(_class_list(files, listing)))
    with naming(file):
        if "names" in settings:
            names = _names(settings)
        elif count := not names and whole_number(str(settings.get("nc"))):
            names = {number: f"class_{number}" for number in range(min(count, _MOST_NUMBERED))}
    splits = _splits(files, listing, file, settings)

    def read(name: str) -> tuple[str, Drawing] | None:
        image, found = image_of(files, name), []
        if splits and image not in splits:
            return None
        for number, line in enumerate(files.text(name).split("\n"), 1):
            if line.strip(",; \t") and not line.lstrip().startswith("#"):
                with naming(f"line {number}"):
                    found.append(_shape(line, names, "kpt_shape" in settings))
        return image, Drawing(found)

    failed = annotated.read_each(files, listing, files.once(_label_files), read)
    annotated.add_unannotated(files, listing, failed, splits)
    annotated.judge_blanks(files, listing)
    annotated.name_classes(listing, list(names.values()))


def _class_list(files: Files, listing: Listing) -> list[str]:
    """Darknet's and labelImg's: one name a line, and nothing else."""
    lists = files.with_suffix(".names", "_darknet.labels")
    lists += [name for name in files.others if name.lower().split("/")[-1] == "classes.txt"]
    lines = [line.strip() for name in lists[:1] for line in files.text(name).split("\n")]
    listing.used.update(lists[:1] if any(lines) else ())
    return list(filter(None, lines))


def _names(settings: Any) -> dict[int, str]:
    names = settings.get("names") if isinstance(settings, dict) else None
    if isinstance(names, str) and names and not re.search(r"[,\s]", names):
        names = [names]
    pairs = names.items() if isinstance(names, dict) else enumerate(names or ())
    found = {whole_number(str(number)): name for number, name in pairs}
    is_plain = all(isinstance(name, str) for name in found.values())
    if not isinstance(names, dict | list) or None in found or not is_plain:
        raise UserError("its names must be a list, such as [crack, pit], or a table by number.")
    return {n: annotated.class_name(found[n]) for n in sorted(n for n in found if n is not None)}


def _shape(line: str, names: Mapping[int, str], has_keypoints: bool) -> Shape:
    cells = [cell.strip(",").replace(",", ".") for cell in re.split(r"[\s;]+", line.strip(",; \t"))]
    cells = cells if len(cells) > 4 else re.split(r"\s*,\s*", line.strip(",; \t"))
    number = whole_number(re.sub(r"\.0*(e\+?0+)?$", "", cells[0]))
    if number is None or number < 0 or (names and number not in names):
        known = f"one of {some(names, 10)}" if names else "a whole number"
        raise UserError(f"the class is {cells[0]!r:.30}, but must be {known}. Correct it.")
    name = names.get(number, f"class_{number}")
    is_box = has_keypoints or len(cells) < 7  # A sixth number is a confidence.
    points = numbers_of(cells[1:5] if is_box else cells[1:], 2, "what follows the class")
    if np.abs(points).max() > 1.5:
        raise UserError("its numbers look like pixels. YOLO gives shares of the image, 0 to 1.")
    box = points[0] + np.outer([-0.5, 0.5], points[1])
    if is_box:
        return Shape(name, "relative box", box, is_box=True)
    return Shape(name, "relative polygon", points[2:] if _frames(box, points[2:]) else points)


def _frames(box: np.ndarray, points: np.ndarray) -> bool:
    """Some converters write a polygon's box before it."""
    if len(points) < 3:
        return False
    both = np.array([box, [points.min(axis=0), points.max(axis=0)]])
    shared = (both[:, 1].min(axis=0) - both[:, 0].max(axis=0)).clip(0).prod()
    return bool(shared > _SAME_BOX * (np.diff(both, axis=1).prod(axis=2).sum() - shared))


def _splits(
    files: Files, listing: Listing, file: str, settings: Mapping[str, Any]
) -> dict[str, str]:
    """Each image's split, as the settings give it. An image in two stays in the first."""
    splits, start = dict[str, str](), _root(files, file, settings.get("path"))
    for key in sorted(filter(split_named, settings), key=lambda key: split_named(key) != "train"):
        split, paths = str(split_named(key)), settings[key]
        for path in paths if isinstance(paths, list) else [paths]:
            if not isinstance(path, str) or path in ("", "null", "~"):
                continue
            if not (images := _images_at(files, listing, path, start)):
                listing.notes.append(f"{file} names {path} for {key}, where the data has no image.")
            splits = dict.fromkeys(images, split) | splits
    return splits if "train" in splits.values() else {}


def _root(files: Files, file: str, path: Any) -> str:
    """The folder that the settings' `path` names by its end, or else their own."""
    own = posixpath.dirname(file)
    parts = _parts(path) if isinstance(path, str) else []
    for first in range(len(parts)):
        for folder in (posixpath.join(own, *parts[first:]), "/".join(parts[first:])):
            if any(name.startswith(f"{folder}/") for name in files.images):
                return folder
    return own


def _parts(path: str) -> list[str]:
    return [part for part in path.replace("\\", "/").split("/") if part.strip(".")]


def _images_at(files: Files, listing: Listing, path: str, start: str) -> list[str]:
    """Of a folder or a list. The path was written on another machine, so only its end counts."""
    parts = _parts(path)
    split = split_of("/".join([*parts[-2:], ""]))
    for first in range(max(len(parts), 1)):
        end = "/".join(parts[first:])
        if split and not split_of(f"{end}/"):
            break  # Else test/images would turn into images.
        for place in (posixpath.join(start, end), end):
            if place.lower().endswith(".txt") and place in files:
                return _listed(files, listing, place)
            prefix = posixpath.join(place, "").lower()
            if found := [name for name in files.images if name.lower().startswith(prefix)]:
                return found
    return []


def _listed(files: Files, listing: Listing, name: str) -> list[str]:
    images = []
    listing.used.add(name)
    for number, line in enumerate(files.text(name).split("\n"), 1):
        with listing.problems.at(f"{name}, line {number}"):
            images += [image_of(files, name, unquote(line))] if line.strip() else []
    return images


LAYOUT = Layout(
    "yolo",
    _read,
    annotated.KINDS,
    "YOLO",
    "data.yaml, train/images/a.jpg and train/labels/a.txt",
    _fits,
    WRITTEN,
)
