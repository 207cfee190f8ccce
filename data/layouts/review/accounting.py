"""No file that could speak of the images is passed over: it is applied, or it stops the command."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

from towers.data.io.files import Files
from towers.data.io.problems import BadFile, some
from towers.data.layouts.pairing import is_photo, marks_anything, pair_masks
from towers.data.layouts.review.side_tables import Column, Samples
from towers.data.layouts.review.unread import Unread, candidates, judge
from towers.data.scan.listing import Listing
from towers.errors import UserError

_LEAST_GROUPS = 3  # One for each split.


def account(
    files: Files,
    listing: Listing,
    layout: str,
    read_by_others: Collection[str] = (),
    way_on: str = "",
) -> bool:
    """Records a problem for each such file, and tells whether there is one."""
    used = {*listing.files_used(), *listing.set_aside, *read_by_others}
    samples, names = Samples(files, listing), candidates(files, used)
    unread: dict[str, Unread] = {}
    for name, found in zip(names, files.each(lambda n: judge(n, samples), names), strict=True):
        if isinstance(found, UserError):
            raise found
        unread[name] = found
    unread |= _divide(listing, unread) | _contrary_masks(files, samples, used)
    by_cause = defaultdict(list)
    for name, one in unread.items():
        if one.cause and not _is_overruled(files, listing, one, layout):
            by_cause[one.cause].append(name)
    for number, (cause, alike) in enumerate(by_cause.items(), 1):
        advice = f"{cause} {way_on}".rstrip() if number == len(by_cause) else cause
        listing.lose(some(alike, 2), BadFile(advice))
    return bool(by_cause)


def _is_overruled(files: Files, listing: Listing, one: Unread, layout: str) -> bool:
    """Who names a layout or a file has chosen among the formats, but has made no image good."""
    is_another = one.format and one.format.layout not in ("", layout)
    is_table = one.table.dissent or one.table.is_bare
    is_chosen = files.reading.layout or files.chosen
    return bool(is_chosen and (is_another or is_table or not listing.presumed))


def _contrary_masks(files: Files, samples: Samples, used: set[str]) -> dict[str, Unread]:
    """Those that mark an image which an annotation file calls good."""
    drawn = [e for e in samples.entries.values() if e.drawing and not samples.label(e)]
    masks = (m for e in drawn for m in pair_masks(files).masks_of.get(e.image, ()) if m not in used)
    cause = "a mask that marks an image without shapes. Annotate that image, or remove the mask."
    return {
        m: Unread(cause) for m in masks if marks_anything(files, [m]) and not is_photo(files, m)
    }


def _divide(listing: Listing, unread: dict[str, Unread]) -> dict[str, Unread]:
    """Gives the samples the splits and groups of side tables. Returns those that are at odds."""
    splits, groups, has_train = Column(), Column(), False
    are_given = any(entry.split != "train" for entry in listing.entries)
    if are_given:
        splits = {entry.image: entry.split for entry in listing.entries}
    applied, at_odds = list[str](), list[str]()
    for name, one in unread.items():
        own, parts = one.table.splits, one.table.groups
        if are_given and "imagesets/" in name.lower():  # Pascal VOC has other lists for boxes.
            continue
        if not _LEAST_GROUPS <= len(set(parts.values())) < len(parts):
            parts = {}
        if one.cause or not (own or parts):
            continue
        has_train |= "train" in own.values()
        is_at_odds = any(splits.setdefault(image, own[image]) != own[image] for image in own)
        (at_odds if is_at_odds else applied).append(name)
        groups |= parts
    if at_odds:
        cause = "it puts images into other splits than their folders or another list. Keep one."
        return dict.fromkeys(at_odds, Unread(cause))
    if applied:
        listing.used.update(applied)
        listing.notes.append(f"Splits or groups come from {some(applied)}.")
        kept = (e for e in listing.entries if e.image in splits or not has_train)
        listing.entries = [
            replace(e, split=splits.get(e.image, "train"), group=e.group or groups.get(e.image, ""))
            for e in kept
        ]
    return {}
