"""Finds the images to predict on, in any mix of files, folders and zips."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np

from towers.data.io.files import Files
from towers.data.io.images import (
    IMAGE_SUFFIXES,
    OTHER_PICTURES,
    decode_first_picture,
    decode_pixels,
    is_image,
)
from towers.data.io.problems import naming, some
from towers.data.layouts.pairing import pair_masks
from towers.errors import UserError
from towers.internals.console import log

# Listed all the same, so that each gets an error and no part goes uninspected without a word.
_UNREADABLE = (*OTHER_PICTURES, ".mp4", ".avi", ".mov", ".mkv", ".webm", ".wmv", ".mpg")
_MOST_OUTLINE = 0.1


@dataclass(frozen=True)
class ImageFile:
    """`name` is relative, unique among those listed together, and safe to name outputs by."""

    name: str
    path: str
    _files: Files = field(repr=False)
    _entry: str = field(repr=False)
    _decode: Callable[[bytes], np.ndarray] = field(repr=False)

    def content(self) -> bytes:
        return self._files.read(self._entry)

    def read(self) -> np.ndarray:
        """The decoded image, or a UserError that names the file."""
        data = self.content()
        with naming(self.path):
            return self._decode(data)

    def lies_below(self, folder: str, beside: str) -> bool:
        """Whether a folder of this name is above it, and was listed with that file beside it."""
        above = self._entry.split("/")[:-1]
        places = (above[:depth] for depth, name in enumerate(above) if name == folder)
        return any("/".join([*place, beside]) in self._files.once(_names) for place in places)


def list_images(
    paths: Iterable[str | os.PathLike[str]], decode: Callable[[bytes], np.ndarray] = decode_pixels
) -> list[ImageFile]:
    """Each image once, without the masks that a labelled folder holds.

    `decode` brings a file to the scale of the run that scores it.
    """
    images: dict[str, ImageFile] = {}
    taken: set[str] = set()
    for files in (Files(os.path.expanduser(path)) for path in paths):
        for entry in _entries(files):
            path = files.locate(entry)
            if path in images:
                continue
            name, copy = entry, 1
            while name.casefold() in taken:
                copy += 1
                name = "{1} ({0}){2}".format(copy, *posixpath.splitext(entry))
            taken.add(name.casefold())
            images[path] = ImageFile(name, path, files, entry, decode)
    return list(images.values())


def _names(files: Files) -> frozenset[str]:
    return frozenset(files.names)


def _entries(files: Files) -> list[str]:
    if files.chosen:
        return [files.chosen]  # Named by the user, so tried whatever its suffix.
    # A PNG that only shares a JPEG's stem may well be another photo, so it stays.
    masks = {
        mask
        for image, own in pair_masks(files).masks_of.items()
        for mask in own
        if posixpath.splitext(mask)[0] != posixpath.splitext(image)[0] and _looks_drawn(files, mask)
    }
    if masks:
        log.info(f"Passing over {len(masks)} masks in {files.path}: {some(sorted(masks), 2)}.")
    names = [
        name
        for name in files.names
        if (is_image(name) or name.lower().endswith(_UNREADABLE)) and name not in masks
    ]
    if not names:
        raise UserError(
            f"{files.path} holds no images ({' '.join(IMAGE_SUFFIXES)}). Check the path."
        )
    return names


def _looks_drawn(files: Files, name: str) -> bool:
    """A mask is flat but for its outlines, unlike the photo of a bottle's label in 1_label.jpg."""
    try:
        pixels = decode_first_picture(files.read(name))
    except UserError:
        return False
    return bool(np.sum(pixels[:, 1:] != pixels[:, :-1]) < _MOST_OUTLINE * pixels.size)
