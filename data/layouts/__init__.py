"""Recognises how a data set is laid out, and reads it."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from towers.data import storage
from towers.data.files import Files
from towers.data.layouts import paired
from towers.data.problems import some
from towers.data.source import Dataset
from towers.errors import UserError

KINDS = ("defect", "classification", "segmentation")
_MASKED = ("defect", "segmentation")


@dataclass(frozen=True)
class Layout:
    name: str
    example: str
    kinds: tuple[str, ...]
    matches: Callable[[Files, str], bool]
    read: Callable[[Files, str], Dataset]


# The first match wins, so layouts that say more about themselves come first.
LAYOUTS = (
    Layout(
        "masks beside images",
        "a.jpg with a_label.bmp, a_GT.png, a_mask.png or a.png, at any depth",
        _MASKED,
        paired.masks_beside,
        paired.read,
    ),
    Layout(
        "image and mask folders",
        "images/a.jpg with masks/a.png",
        _MASKED,
        paired.masks_apart,
        paired.read,
    ),
)


def open_dataset(path: str | os.PathLike[str], kind: str) -> Dataset:
    """Reads a folder or zip as data of one of the KINDS, and checks every file in it."""
    if kind not in KINDS:
        raise UserError(f"No reader knows {kind!r} data. The kinds are {', '.join(KINDS)}.")
    path = os.path.expanduser(path)
    if not storage.exists(path):
        raise UserError(f"The data path {path!r} does not exist. {_understood(kind)}")
    files = Files(path)
    if not files.names:
        raise UserError(f"The data path {path!r} holds no files. {_understood(kind)}")
    if layout := _detect(files, kind):
        return replace(layout.read(files, kind), name=_short_name(path), layout=layout.name)
    found = f"It holds {some(sorted({''.join(n.partition('/')[:2]) for n in files.names}))}."
    for other in reversed(KINDS):
        if layout := _detect(files, other):
            found = f"It looks like {other} data ({layout.name}); choose a --model for that."
            break
    raise UserError(f"No {kind} data was found in {path!r}. {found} {_understood(kind)}")


def _detect(files: Files, kind: str) -> Layout | None:
    return next((one for one in LAYOUTS if kind in one.kinds and one.matches(files, kind)), None)


def _understood(kind: str) -> str:
    lines = [f"  {layout.name}: {layout.example}" for layout in LAYOUTS if kind in layout.kinds]
    return "\n".join(["Give a folder or zip in one of these layouts:", *lines])


def _short_name(path: str) -> str:
    name = os.path.basename(path.rstrip("/") if storage.is_url(path) else os.path.abspath(path))
    if not storage.is_folder(path):
        name = os.path.splitext(name)[0]
    return re.sub(r"[^\w.]+", "-", name).strip("-.")[:40] or "data"
