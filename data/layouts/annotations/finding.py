"""Finds the image that an annotation speaks of."""

from __future__ import annotations

import posixpath
import re
import unicodedata
from collections import defaultdict
from urllib.parse import unquote

from towers.data.io.files import Files
from towers.data.io.problems import BadFile, some
from towers.data.layouts.folders import folder_of, loose_split, place_of, stem_of, words
from towers.data.layouts.pairing import is_photo, pair_masks
from towers.errors import UserError

_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}(-|__)")  # Label Studio's.


def split_of(name: str) -> str | None:
    """What a path hints at on its own. It matches annotations with images."""
    return place_of(name).split or loose_split(posixpath.dirname(name))


def namesakes(files: Files, name: str) -> list[str]:
    """The images that are called like it, also after a tool has made a URL of their names."""
    images, stem = files.once(_images_by_stem), stem_of(name.replace("\\", "/"))
    if stem in images:
        return images[stem]
    stem = unicodedata.normalize("NFC", unquote(stem)).lower()
    bare = _UPLOAD_PREFIX.sub("", stem)
    return images.get(stem) or images.get(bare) or images.get(f" {bare}", [])


def _images_by_stem(files: Files) -> dict[str, list[str]]:
    """By "a b", "a b.jpg", "/train/a b" and " a_b" alike."""
    images = defaultdict(list)
    for name in files.images:
        path = name.lower()
        bare, file = path.rpartition(".")[0], path.rpartition("/")[2]
        stem = bare.rpartition("/")[2]
        for key in (stem, file, f"/{bare}", *[f" {stem.replace(' ', '_')}"] * (" " in stem)):
            images[key].append(name)
    return dict(images)


def _in_the_usual_places(files: Files, annotation: str, path: str) -> list[str]:
    """Spares comparing all namesakes, of which a folder for each part can give thousands."""
    own = f"/{annotation.lower()}"
    places = [own, "/images/".join(own.rsplit("/labels/", 1))]
    if path:
        places = [posixpath.join(posixpath.dirname(own), path), *[f"/{path}"] * ("/" in path)]
    found = (files.once(_images_by_stem).get(posixpath.splitext(place)[0]) for place in places)
    return next(filter(None, found), [])


def image_of(files: Files, annotation: str, written: str = "") -> str:
    """The image that an annotation file names or, failing a name, that is called like it."""
    if "%" in written and stem_of(written) not in files.once(_images_by_stem):
        written = unquote(written)
    folder = posixpath.dirname(annotation)
    path = unicodedata.normalize("NFC", written).replace("\\", "/").lower()
    found = _in_the_usual_places(files, annotation, path) or namesakes(files, path or annotation)
    if not any(name in pair_masks(files).masks_of for name in found):
        # No mask stands in for a missing photo.
        found = [n for n in found if posixpath.dirname(n) == folder or is_photo(files, n)]
    exact = [name for name in found if posixpath.basename(path) == name.lower().split("/")[-1]]
    photos = (
        [name for name in exact or found if name in pair_masks(files).masks_of] or exact or found
    )
    if len(photos) == 1 and split_of(annotation) is None:
        return photos[0]
    own = set(words(re.sub(r"(?<=\D)(?=\d)", " ", annotation if written else folder)))
    split = split_of(f"{posixpath.splitext(annotation)[0]}/" if written else annotation)
    likeness = {
        name: (
            name.lower() == posixpath.normpath(posixpath.join(folder.lower(), path or "/")),
            len(posixpath.commonprefix([f"/{name.lower()}"[::-1], f"/{path}"[::-1]]).split("/")),
            posixpath.dirname(name) == folder,
            split_of(name) == split,
            folder_of(name) == folder_of(annotation),
            len(own & set(words(posixpath.dirname(name)))),
        )
        for name in photos
        # Where splits have folders, a missing image is never taken from another's.
        if len(photos) == 1 or split_of(name) in (None, split) or split is None
        if split_of(annotation) in (None, split_of(name)) or split_of(name) is None
    }
    best = max(likeness.values(), default=None)
    images = [name for name in likeness if likeness[name] == best]
    if not images:
        what = written or f"an image called {stem_of(annotation)}"
        raise BadFile(f"{what} does not exist in the data's folder. Add it there.")
    if len(images) > 1:
        raise UserError(f"its image could be {some(images)}. Put it beside its image.")
    return images[0]
