"""Which files are masks, and whose."""

from __future__ import annotations

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain

from towers.data.io.files import Files
from towers.data.io.images import decode_first_picture
from towers.data.io.masks import decode_defect_mask
from towers.data.io.problems import BadFile, some
from towers.data.layouts.folders import place_of, split_within, stem_of, words
from towers.data.scan.listing import Listing
from towers.data.scan.looks import has_many_shades
from towers.errors import UserError

# The tail allows for "12_GT (copy).png", which KolektorSDD2 ships.
_MASK_SUFFIX = re.compile(r"[_\-. ](?:label|gt|mask)(?=( \(\w+\))?$)", re.IGNORECASE)
_LONGER_SUFFIX = re.compile(r"[_\-. ](?:label|gt|mask|seg|segmentation)s?(\d*|[_\-. ].*)$")
_MASK_PREFIX = re.compile(r"^(?:label|gt|mask|seg)[_\-. ]")
_ROLE_WORD = re.compile(r"(?<![a-z])(?:label|gt|mask|seg)(?![a-z])")
_MASK_WORD = re.compile(
    r"(masks?|labels?|lab|gt|(ground)?truths?|annotations?|seg|segmentations?)\d*"
)
_PREVIEW_WORD = re.compile(r"visuali[sz]ations?|vi[sz]|previews?|overlays?")
_INSTANCES = re.compile(r"(^|/)segmentation_?(object|instance)s?/", re.IGNORECASE)

Key = tuple[str, tuple[str, ...] | None]  # An image's stem and folders. None stands for any.


@dataclass(frozen=True)
class Pairs:
    """Every image with its masks, and the masks that fit no single image."""

    masks_of: dict[str, tuple[str, ...]]
    strays: dict[str, str]
    apart: bool  # Whether any mask lies in a folder of masks.

    @property
    def masks(self) -> list[str]:
        return [mask for masks in self.masks_of.values() for mask in masks]

    def report(self, listing: Listing) -> None:
        for mask, reason in self.strays.items():
            listing.lose(mask, BadFile(reason))


def pair_masks(files: Files) -> Pairs:
    return files.once(_pair)


def _pair(files: Files) -> Pairs:
    """A mask lies in a mask folder, has a mask suffix, or is a PNG beside its namesake."""
    usual = usual_names(files)
    names = {n: usual.get(n, n) for n in files.images if usual.get(n, n)}
    not_png = {posixpath.splitext(n)[0] for n in names if not n.lower().endswith(".png")}
    masks = {}
    masks_of: dict[str, tuple[str, ...]] = {}
    index: dict[Key, list[str]] = defaultdict(list)
    for name, meant in names.items():
        path, suffix = posixpath.splitext(name)
        namesake = suffix.lower() == ".png" and path in not_png
        if namesake or _is_named_a_mask(meant):
            masks[name] = meant
        else:
            masks_of[name] = ()
            index[stem_of(name), place_of(name).rest].append(name)
            index[stem_of(name), None].append(name)

    strays, apart = {}, False
    for mask, meant in masks.items():
        keys = chain(_owner_keys(meant), looser_keys(meant))
        found = (index[key] for key in keys if key in index)
        owners = _closest(meant, next(found, []))
        if not owners:
            strays[mask] = "this mask has no image. Add the image or remove the mask."
        elif len(owners) > 1:
            strays[mask] = f"this mask fits {some(owners)}. Give the masks the images' folders."
        else:
            masks_of[owners[0]] += (mask,)
            apart |= place_of(meant).holds_masks
    if len(strays) == len(masks) and (numbered := _by_number(list(masks), list(masks_of))):
        return Pairs(
            masks_of | numbered, {}, any(place_of(one).holds_masks for one in masks.values())
        )
    return Pairs(masks_of, strays, apart)


def _by_number(masks: Sequence[str], images: Sequence[str]) -> dict[str, tuple[str, ...]]:
    """Where no name pairs, as with mask7.png and image7.png, every mask's number may."""
    owners = defaultdict(list)
    for image in images if masks else ():
        owners[_number(image)].append(image)
    found = [_closest(mask, owners[_number(mask)]) if _number(mask) else [] for mask in masks]
    pairs: dict[str, tuple[str, ...]] = {
        own[0]: (mask,) for mask, own in zip(masks, found, strict=True) if len(own) == 1
    }
    return pairs if len(pairs) == len(masks) > 1 else {}


def _number(name: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", stem_of(name))))


def _is_named_a_mask(name: str) -> bool:
    return place_of(name).holds_masks or bool(_MASK_SUFFIX.search(stem_of(name)))


def _owner_keys(mask: str) -> list[Key]:
    """The stem and folders that its image may have."""
    place, stem = place_of(mask), stem_of(mask)
    rest = None if place.holds_masks and not place.rest else place.rest  # A flat mask folder.
    return [(_MASK_SUFFIX.sub("", stem), rest), (stem_of(stem), rest)]  # Also "a.jpg.png".


def looser_keys(mask: str) -> Iterator[Key]:
    """Where an image has several masks, their names or folders tell them apart."""
    place, stem = place_of(mask), stem_of(mask)
    if not place.holds_masks:
        return
    if place.rest:  # A folder for each image, as in masks/a/0.png.
        yield place.rest[-1].lower(), place.rest[:-1] or None
    yield stem, (*place.rest, "rgb")  # As in crack/gt/a.png, for crack/rgb/a.png.
    for shorter in _shorter(stem):  # As in masks/a_1.png.
        yield shorter, place.rest or None
    for shorter in (_MASK_SUFFIX.sub("", stem), *_shorter(stem)):  # As in masks/crack/a.png.
        yield shorter, ()
    for word in ("img", "image", "im"):  # As in masks/mask_1.png, for images/img_1.jpg.
        yield _ROLE_WORD.sub(word, stem), place.rest or None


def _shorter(stem: str) -> list[str]:
    """Without a leading word for mask, and without one, two or three words at its end."""
    ends = [match.start() for match in re.finditer(r"[_\-. ]+", stem)][:-4:-1]
    return [_MASK_PREFIX.sub("", stem), *(stem[:end] for end in ends)]


def usual_names(files: Files) -> dict[str, str]:
    """For masks with further words in their names, the name without those. For previews, "".

    A word alone proves nothing, as in with_mask/. Other images must have the same names.
    """
    images = files.images
    by_folder = defaultdict(list)
    for name in images:
        by_folder[posixpath.dirname(name)].append(name)
    meant = {folder: _usual_folder(folder) for folder in by_folder}
    photos = [
        n for f in by_folder if meant[f] == f for n in by_folder[f] if not _is_named_a_mask(n)
    ]
    stems, paths = set(map(stem_of, photos)), {posixpath.splitext(n)[0].lower() for n in photos}
    usual: dict[str, str] = {}
    for folder, names in by_folder.items():
        if meant[folder] == folder:
            continue
        owned = sum(not stems.isdisjoint([stem_of(n), *_shorter(stem_of(n))]) for n in names)
        if 2 * owned > len(names) and not (meant[folder] and is_photo(files, names[0])):
            usual |= {n: meant[folder] and meant[folder] + n[len(folder) :] for n in names}
    if any(place_of(name).holds_masks for name in images):
        usual |= {name: "" for name in images if _INSTANCES.search(name)}
    for name in photos:
        path, suffix = posixpath.splitext(name)
        match = _LONGER_SUFFIX.search(stem_of(name))
        owner = path[: len(path) - len(match[0])] if match else ""
        if owner.lower() in paths and not is_photo(files, name):
            usual[name] = f"{owner}_mask{suffix}"
    return usual


def _usual_folder(path: str) -> str:
    folders = []
    for folder in path.split("/"):
        if any(map(_PREVIEW_WORD.fullmatch, words(folder))):
            return ""
        if place_of(f"{folder}/").rest and any(map(_MASK_WORD.fullmatch, words(folder))):
            folder = f"{split_within(folder) or ''}_masks"
        folders.append(folder)
    return "/".join(folders)


def is_photo(files: Files, name: str) -> bool:
    with suppress(UserError):
        return has_many_shades(decode_first_picture(files.read(name)))
    return False


def marks_anything(files: Files, masks: Sequence[str]) -> bool:
    """One that cannot be read may well."""
    with suppress(UserError):
        return any(decode_defect_mask(files.read(mask)).any() for mask in masks)
    return True


def _closest(mask: str, images: Sequence[str]) -> list[str]:
    """Of the images with the mask's stem, those whose folders agree best with the mask's."""
    own = place_of(mask)
    likeness = {
        image: (
            posixpath.dirname(image) == posixpath.dirname(mask),
            place.verdict == own.verdict == 0,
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
