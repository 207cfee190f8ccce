"""What the names of files and folders say: split, verdict, part, and whose mask a file is."""

from __future__ import annotations

import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from towers.data.reading.files import Files
from towers.data.reading.images import is_image
from towers.data.reading.lists import keyword
from towers.data.reading.problems import Problems, some

_SPLIT = re.compile(
    r"(?:(?P<train>train(?:ing)?)|(?P<val>val|valid|validation|eval|evaluation|dev)"
    r"|(?P<test>test(?:ing)?|t10k))(?:set|data|list|split|labels)?"
)
_GOOD = re.compile(r"good|ok|okay|normal|pass|negative|defectfree|no[nt]?defect(s|ive)?")
_DEFECT = re.compile(r"defect(s|ive)?|bad|ng|nok|notok|fail|positive|abnormal|anomal(y|ies|ous)")
_ROLE = re.compile(
    r"(?P<rest>.*?)(?:(?:jpeg)?images?|imgs?(?:dir)?|(?P<masks>(?:seg|segmentation)?(?:masks?|labels?)"
    r"|annotations?|ann(?:dir)?|gt|groundtruth|segmentation(?:s|class)?))"
)
# The tail allows for "12_GT (copy).png", which KolektorSDD2 ships.
_MASK_SUFFIX = re.compile(r"[_\-. ](?:label|gt|mask)(?=( \(\w+\))?$)", re.IGNORECASE)


def split_named(text: str) -> str | None:
    match = _SPLIT.fullmatch(keyword(text))
    return match.lastgroup if match else None


def words(name: str) -> list[str]:
    """The words of a name such as "x_train", "trainX" or "t10k-images.gz", in lower case."""
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def split_within(name: str) -> str | None:
    """The split that the last such word of a name stands for."""
    return next(filter(None, map(split_named, reversed(words(name)))), None)


def verdict_named(text: str) -> int | None:
    """0 for a word that means good, 1 for one that means defective."""
    word = keyword(text)
    return 0 if _GOOD.fullmatch(word) else 1 if _DEFECT.fullmatch(word) else None


@dataclass(frozen=True)
class Place:
    """What the folders above a file say. `rest` are the folders that are no known word."""

    split: str | None
    verdict: int | None
    holds_masks: bool
    rest: tuple[str, ...]


def place_of(name: str) -> Place:
    return _place(posixpath.dirname(name))


@lru_cache(maxsize=4096)
def _place(path: str) -> Place:
    split, verdict, holds_masks, rest = None, None, False, []
    for folder in filter(None, path.split("/")):
        word = keyword(folder)
        role = _ROLE.fullmatch(word)
        word = role["rest"] if role else word  # As in "masks", "train_masks" or "good_images".
        if split_named(word):
            split = split or split_named(word)
        elif verdict_named(word) is not None:
            verdict = verdict_named(word)
        elif word or not role:
            rest.append(folder)
            continue
        holds_masks |= bool(role and role["masks"])
    return Place(split, verdict, holds_masks, tuple(rest))


def part_groups(images: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """Each image's part, where folders stand for parts, and a note that says so."""
    groups = {image: "/".join(place_of(image).rest) for image in images}
    folders = sorted(set(groups.values()) - {""})
    # Beside good/ or below defect/, plain words name kinds of defect; parts carry numbers.
    has_verdicts = any(place_of(image).verdict is not None for image in images)
    if len(folders) < 3 or (has_verdicts and not all(re.search(r"\d", f) for f in folders)):
        return {}, []
    return groups, [f"Each folder ({some(folders, 2)}) is one part and stays in one split."]


@dataclass(frozen=True)
class Pairs:
    """Every image with its mask or None, and the masks that fit no single image."""

    mask_of: dict[str, str | None]
    strays: dict[str, str]

    @property
    def masks(self) -> list[str]:
        return [mask for mask in self.mask_of.values() if mask]

    def problems(self, files: Files) -> Problems:
        problems = Problems(files.path)
        for mask, reason in self.strays.items():
            problems.add(mask, reason)
        return problems


@lru_cache(maxsize=1)  # Several layouts ask while one data set is being recognised.
def pair_masks(files: Files) -> Pairs:
    """A mask lies in a mask folder, has a mask suffix, or is a PNG beside its namesake."""
    names = [name for name in files.names if is_image(name)]
    not_png = {posixpath.splitext(n)[0] for n in names if not n.lower().endswith(".png")}
    masks = []
    mask_of: dict[str, str | None] = {}
    index: dict[tuple[str, tuple[str, ...] | None], list[str]] = defaultdict(list)
    for name in names:
        path, suffix = posixpath.splitext(name)
        namesake = suffix.lower() == ".png" and path in not_png
        if namesake or place_of(name).holds_masks or _MASK_SUFFIX.search(_stem(name)):
            masks.append(name)
        else:
            mask_of[name] = None
            index[_stem(name), place_of(name).rest].append(name)
            index[_stem(name), None].append(name)

    strays = {}
    for mask in masks:
        place = place_of(mask)
        stems = (_MASK_SUFFIX.sub("", _stem(mask)), _stem(_stem(mask)))  # Also "a.jpg.png".
        rest = None if place.holds_masks and not place.rest else place.rest  # A flat mask folder.
        owners = _closest(mask, index[stems[0], rest] or index[stems[1], rest])
        if not owners:
            strays[mask] = "this mask has no image. Add the image or remove the mask."
        elif len(owners) > 1:
            strays[mask] = f"this mask fits {some(owners)}. Give the masks the images' folders."
        elif other := mask_of[owners[0]]:
            strays[mask] = f"{owners[0]} has the mask {other} already. Keep one of them."
        else:
            mask_of[owners[0]] = mask
    return Pairs(mask_of, strays)


def _stem(name: str) -> str:
    return posixpath.splitext(posixpath.basename(name))[0].lower()


def _closest(mask: str, images: Sequence[str]) -> list[str]:
    """Of the images with the mask's stem, those whose folders agree best with the mask's."""
    own = place_of(mask)
    likeness = {
        image: (
            posixpath.dirname(image) == posixpath.dirname(mask),
            place.rest == own.rest and place.verdict != 0,
            place.verdict != 0,  # A mask that could be either's is the defective image's.
            place.split == own.split,
        )
        for image, place in zip(images, map(place_of, images), strict=True)
        if own.split in (None, place.split) or place.split is None
        if own.verdict in (None, place.verdict) or place.verdict is None
    }
    best = max(likeness.values(), default=None)
    return [image for image in likeness if likeness[image] == best]
