"""CVAT's export "Segmentation mask": colour masks, and a labelmap.txt that names the colours."""

from __future__ import annotations

import posixpath
import re
from dataclasses import replace

from towers.data.io.files import Files
from towers.data.io.masks import Colour
from towers.data.layouts import paired
from towers.data.layouts.layout import WRITTEN, Layout
from towers.data.layouts.pairing import pair_masks
from towers.data.scan.classes import Classes
from towers.data.scan.listing import Listing
from towers.errors import UserError

_LINE = re.compile(r'"?(.+?)\s*:\s*(\d{1,3})\s*,\s*(\d{1,3})\s*,\s*(\d{1,3})\s*(:.*|"?)')


def _label_map(files: Files) -> str:
    names = [name for name in files.others if posixpath.basename(name).lower() == "labelmap.txt"]
    return min(names, key=len, default="")


def _fits(files: Files, kind: str) -> str:
    name = "" if files.chosen else _label_map(files)
    has_colours = name and any(
        _LINE.fullmatch(line.strip()) for line in files.text(name).split("\n")
    )
    return (
        f"{name} names the colours of the masks" if has_colours and pair_masks(files).apart else ""
    )


def _read(files: Files, listing: Listing) -> None:
    name, colours = _label_map(files), dict[str, Colour]()
    for number, line in enumerate(map(str.strip, files.text(name).split("\n")), 1):
        if not line.strip(",;") or line.lstrip('"').startswith("#"):
            continue
        match = _LINE.fullmatch(line)
        if not match or max(map(int, match.groups()[1:4])) > 255:
            raise UserError(f"{name}, line {number}: expected a line such as `pit:250,50,83::`.")
        colour = int(match[2]), int(match[3]), int(match[4])
        if match[1] in colours or colour in colours.values():
            raise UserError(f"{name}, line {number}: its name or colour is taken. Give it another.")
        colours[match[1]] = colour
    # CVAT sorts the background in among the others.
    unmarked = next((label for label in colours if colours[label] == (0, 0, 0)), "background")
    background = "background" if "background" in colours else unmarked
    colours = {background: colours.get(background, (0, 0, 0))} | colours
    classes = Classes(tuple(colours), tuple(colours.values()), name, (name,))
    listing.classes = replace(classes, expected=listing.classes.expected)
    paired.read(files, listing)


LAYOUT = Layout(
    "cvat",
    _read,
    ("segmentation", "defect"),
    "CVAT masks",
    "labelmap.txt, JPEGImages/a.jpg and SegmentationClass/a.png",
    _fits,
    WRITTEN,
)
