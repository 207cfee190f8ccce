"""YOLO's text file for each image, with boxes or polygons, and the data.yaml that names them."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from towers.data.io.documents import parse_yaml
from towers.data.io.files import Files
from towers.data.io.images import is_image
from towers.data.io.lists import unquote, whole_number
from towers.data.io.problems import naming, some
from towers.data.io.shapes import Drawing, Shape, numbers_of
from towers.data.layouts.annotations import collecting as annotated
from towers.data.layouts.folders import split_named, stem_of
from towers.data.layouts.layout import WRITTEN, Layout
from towers.data.scan.listing import Listing
from towers.errors import UserError

_ROW = re.compile(r"\d+(\.0*)?([\s,;]+-?[\d.][\d.,]*+(e-?\d+)?){4}", re.IGNORECASE)
_MOST_SNIFFED = 200


def _fits(files: Files, kind: str) -> str:
    names = files.once(_label_files)
    if files.chosen and not files.chosen.lower().endswith((".yaml", ".yml")):
        return ""
    for name in [name for name in names if files.size(name)][:_MOST_SNIFFED]:
        with suppress(UserError):
            if _ROW.match(files.text(name).lstrip()):
                return f"{name} holds the boxes or polygons of an image"
    has_names = names and _settings_file(files)
    return f"{has_names} names the classes of labels such as {names[0]}" if has_names else ""


def _label_files(files: Files) -> list[str]:
    """Those called like an image, and the others in a folder named labels."""
    return [
        name
        for name in annotated.with_suffix(files, ".txt")
        if annotated.namesakes(files, name)
        or (
            "labels" in name.lower().split("/")
            and stem_of(name) not in ("classes", "labels")
            and not split_named(stem_of(name))
        )
    ]


def _settings_file(files: Files) -> str:
    names = [n for n in annotated.with_suffix(files, ".yaml", ".yml") if files.chosen in (None, n)]
    names = [name for name in names if annotated.first_holding(files, [name], b"names")]
    return min(names, key=lambda n: (stem_of(n) != "data", n.count("/"), n), default="")


def _read(files: Files, listing: Listing) -> None:
    file, settings = _settings_file(files), dict[str, Any]()
    names = dict(enumerate(_class_list(files)))
    if file:
        with naming(file):
            settings = parse_yaml(files.text(file))
            names = _names(settings)
        files.opened.add(file)

    def read(name: str) -> tuple[str, Drawing]:
        found = []
        for number, line in enumerate(files.text(name).split("\n"), 1):
            if line.strip(",; \t") and not line.lstrip().startswith("#"):
                with naming(f"line {number}"):
                    found.append(_shape(line, names, "kpt_shape" in settings))
        return annotated.image_of(files, name), Drawing(found)

    failed = annotated.read_each(files, listing, files.once(_label_files), read)
    annotated.add_unannotated(files, listing, failed)
    if splits := _splits(files, listing, file, settings):
        kept = [entry for entry in listing.entries if entry.image in splits]
        files.opened -= {entry.where for entry in listing.entries if entry.image not in splits}
        listing.entries = [replace(entry, split=splits[entry.image]) for entry in kept]
    annotated.judge_blanks(files, listing)
    annotated.name_classes(listing, list(names.values()))


def _class_list(files: Files) -> list[str]:
    """Darknet's and labelImg's: one name a line, and nothing else."""
    lists = annotated.with_suffix(files, ".names")
    lists += [name for name in files.names if name.lower().split("/")[-1] == "classes.txt"]
    return [
        line.strip() for name in lists[:1] for line in files.text(name).split("\n") if line.strip()
    ]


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
    if not is_box:
        return Shape(name, "relative polygon", points)
    return Shape(name, "relative box", points[0] + np.outer([-0.5, 0.5], points[1]), is_box=True)


def _splits(
    files: Files, listing: Listing, file: str, settings: Mapping[str, Any]
) -> dict[str, str]:
    """Each image's split, as the settings give it. An image in two stays in the first."""
    splits: dict[str, str] = {}
    for key in sorted(filter(split_named, settings), key=lambda key: split_named(key) != "train"):
        split, paths = str(split_named(key)), settings[key]
        for path in paths if isinstance(paths, list) else [paths]:
            if not isinstance(path, str) or path in ("", "null", "~"):
                continue
            if not (images := _images_at(files, listing, path, posixpath.dirname(file))):
                listing.notes.append(f"{file} names {path} for {key}, where the data has no image.")
            splits = dict.fromkeys(images, split) | splits
    return splits if "train" in splits.values() else {}


def _images_at(files: Files, listing: Listing, path: str, start: str) -> list[str]:
    """Of a folder or a list. The path was written on another machine, so only its end counts."""
    parts = [part for part in path.replace("\\", "/").split("/") if part.strip(".")]
    split = annotated.split_of("/".join([*parts[-2:], ""]))
    for first in range(max(len(parts), 1)):
        end = "/".join(parts[first:])
        if split and not annotated.split_of(f"{end}/"):
            break  # Else test/images would turn into images.
        for place in (posixpath.join(start, end), end):
            if place.lower().endswith(".txt") and place in files.names:
                return _listed(files, listing, place)
            prefix = posixpath.join(place, "").lower()
            if found := [n for n in files.names if n.lower().startswith(prefix) and is_image(n)]:
                return found
    return []


def _listed(files: Files, listing: Listing, name: str) -> list[str]:
    images = []
    for number, line in enumerate(files.text(name).split("\n"), 1):
        with listing.problems.at(f"{name}, line {number}"):
            images += [annotated.image_of(files, name, unquote(line))] if line.strip() else []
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
