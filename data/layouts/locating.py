"""Finds the files that a list means by a path, by a bare name, or by an id without a suffix."""

from __future__ import annotations

import difflib
import posixpath
from collections import defaultdict
from functools import lru_cache

from towers.data.io.files import Files
from towers.data.io.problems import some
from towers.data.layouts.folders import place_of, split_within, stem_of
from towers.errors import UserError

_MOST_COMPARED = 5000


def locate(files: Files, written: str, list_name: str, split: str | None, mask: bool) -> str:
    """Paths start beside or above the list, at the root, in images/, masks/ or a split's folder.

    Failing that, a bare name is looked for in every folder.
    """
    try:
        return files.find(written, _start_folders(files, list_name, split, mask))
    except UserError:
        alike = _with_stem(files, posixpath.splitext(written)[0], split, mask)
        found = [name for name in alike if posixpath.basename(name).lower() == written.lower()]
        if not found:
            raise
    if len(found) > 1:
        raise UserError(f"{written} could be {some(found)}. Write its folder too.")
    return found[0]


def with_suffix(files: Files, identifier: str, split: str | None) -> str:
    """The id with the suffix of its image, or unchanged if there is no such image."""
    stem = posixpath.basename(identifier.replace("\\", "/"))
    found = _with_stem(files, stem, split, mask=False)
    # A PNG beside its namesake is that image's mask.
    suffixes = sorted((posixpath.splitext(name)[1] for name in found), key=".png".__eq__)
    return identifier + "".join(suffixes[:1])


def nearest(files: Files, written: str) -> str:
    """The image whose name is most like it, for a message."""
    names = {posixpath.basename(name): name for name in files.images[:_MOST_COMPARED]}
    own = posixpath.basename(written.replace("\\", "/"))
    return names[difflib.get_close_matches(own[:200], names, n=1, cutoff=0)[0]]


def _with_stem(files: Files, stem: str, split: str | None, mask: bool) -> list[str]:
    """Those in the split's folder, else in no split's, else in train/. Never another split's."""
    names = [
        n for n in files.once(_by_stem).get(stem.lower(), []) if place_of(n).holds_masks == mask
    ]
    for wanted in (split, None, "train"):
        if found := [name for name in names if split_within(posixpath.dirname(name)) == wanted]:
            return found
    return []


def _by_stem(files: Files) -> dict[str, list[str]]:
    names = defaultdict(list)
    for name in files.images:
        names[stem_of(name)].append(name)
    return names


@lru_cache(maxsize=8)
def _start_folders(files: Files, list_name: str, split: str | None, masks: bool) -> list[str]:
    tops = sorted({name.partition("/")[0] for name in files.names if "/" in name})
    return [
        posixpath.dirname(list_name),
        "",
        posixpath.dirname(posixpath.dirname(list_name)),
        *(
            top
            for top in tops
            if (place := place_of(f"{top}/")).holds_masks == masks
            and (place.rest, place.verdict) == ((), None)
            and place.split in (None, split)
        ),
    ]
