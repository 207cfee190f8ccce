"""What the layouts of annotation tools share: finding images, and turning shapes into classes."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from towers.data.io.files import Files
from towers.data.io.lists import whole_number
from towers.data.io.problems import BadFile, some
from towers.data.io.shapes import Drawing, Size
from towers.data.layouts.annotations.finding import namesakes
from towers.data.layouts.columns import verdict_headed
from towers.data.layouts.folders import flag_of, verdict_named, words
from towers.data.layouts.formats import layout_of
from towers.data.layouts.pairing import pair_masks
from towers.data.layouts.places import place_in
from towers.data.scan.classes import DEFECT_CLASSES, Classes, is_background
from towers.data.scan.listing import Entry, Listing
from towers.data.source import IGNORE_INDEX, NO_LABEL
from towers.errors import UserError

KINDS = ("defect", "segmentation")

_MOST_CLASSES = 253
_REMARK = re.compile(r"caption|comment|description|note|remark|url|date|author", re.IGNORECASE)
_STRAY_BLANKS = 10  # With fewer than one empty file to so many missing ones, a tool left it behind.


def files_for_images(files: Files, suffix: str, layout: str) -> list[str]:
    """Those called like an image, even if they are damaged, and the others in that format."""
    names = files.with_suffix(suffix)
    return [name for name in names if namesakes(files, name) or layout_of(files, name) == layout]


def class_name(written: Any) -> str:
    if not (name := unicodedata.normalize("NFC", str(written)).strip()):
        raise UserError("a class has no name. Give it one.")
    return name


def tag_of(question: str, answer: str) -> str:
    """A yes or no says what its question does: "no" to has_defect is good, to blurred nothing."""
    if _REMARK.search(question):
        return ""
    flag, verdict = flag_of(answer), verdict_headed(question)
    if flag is None or (verdict is None and answer.isdecimal()):
        return class_name(answer)
    if verdict is None:
        return question if flag else ""
    return DEFECT_CLASSES[flag == verdict]


def size_of(height: Any, width: Any) -> Size | None:
    """Some tools write 0 or nothing."""
    rows, columns = (whole_number(str(side).strip()) or 0 for side in (height, width))
    return (rows, columns) if min(rows, columns) > 0 else None


def read_each(
    files: Files,
    listing: Listing,
    names: Iterable[str],
    read: Callable[[str], tuple[str, Drawing] | None],
) -> set[str]:
    """Lists the image of each file that annotates one. Returns the images of those that fail."""
    failed = set()
    by_image: dict[str, str] = {}
    for name in names:
        try:
            found = read(name)
        except UserError as error:
            own = namesakes(files, name)
            (listing.problems.record if own else listing.lose)(name, BadFile(str(error)))
            failed.update(own)
            listing.used.add(name)
            continue
        if found is None:
            listing.set_aside.add(name)
            continue
        image, drawing = found
        if by_image.setdefault(image, name) != name:
            listing.problems.add(name, f"{by_image[image]} annotates {image} already. Keep one.")
        split = place_in(files, image).split or place_in(files, name).split or "train"
        listing.entries.append(Entry(image, split=split, where=name, drawing=drawing))
        listing.used.add(name)
    return failed


def add_unannotated(
    files: Files, listing: Listing, failed: Collection[str], splits: Mapping[str, str]
) -> None:
    """These tools write no file for an image without shapes. `splits` are those of any lists."""
    if splits:
        left_out = {entry.where for entry in listing.entries if entry.image not in splits}
        listing.used -= left_out
        listing.set_aside |= left_out
        kept = (entry for entry in listing.entries if entry.image in splits)
        listing.entries = [replace(entry, split=splits[entry.image]) for entry in kept]
    listed, labelled = {e.image for e in listing.entries}, {e.split for e in listing.entries}
    blanks = [e.where for e in listing.entries if _is_blank(e) and e.label != 1]
    missing = []
    for image in pair_masks(files).masks_of:
        place = place_in(files, image)
        split = splits.get(image) if splits else place.split or "train"
        # A split without any annotation has not been labelled.
        if image not in listed and image not in failed and split in labelled:
            missing.append((Entry(image, split=str(split), drawing=Drawing(())), place.verdict))
    unsaid = sum(not _says(files, verdict) for _, verdict in missing)
    are_lost = listing.is_reviewed and unsaid <= _STRAY_BLANKS * len(blanks)
    seen = {_series(entry.image) for entry in listing.entries} | set(map(_series, failed))
    for entry, verdict in missing:
        is_seen = _series(entry.image) in seen or not listing.is_reviewed
        if _says(files, verdict) or (is_seen and not are_lost):
            listing.entries.append(entry)
        elif is_seen:
            what = (
                f"it has no annotation file, though good images have one, such as {blanks[0]}. "
                "Restore it; or, if the image is good, add one without shapes."
            )
            listing.problems.record(entry.image, BadFile(what))
        else:
            what = (
                "nothing in its folder is annotated. Move it away; or, if it is good, into good/."
            )
            listing.problems.record(entry.image, BadFile(what))


def _series(image: str) -> str:
    """Its folder without numbers, so that part07/ and part08/ are one."""
    return re.sub(r"\d+", "", image.rpartition("/")[0])


def _is_blank(entry: Entry) -> bool:
    return not (entry.drawing and entry.drawing.shapes)


def _says(files: Files, verdict: int | None) -> bool:
    """A folder such as defects/ that holds every image is only the data's name."""
    return verdict == 0 or (verdict == 1 and files.once(_is_sorted))


def _is_sorted(files: Files) -> bool:
    return any(place_in(files, image).verdict != 1 for image in pair_masks(files).masks_of)


def label_by_tags(files: Files, listing: Listing, tags: Mapping[str, Sequence[str]]) -> None:
    """A tag of a whole image may be a verdict, or a class that is drawn on other images."""
    drawn = {shape.name for e in listing.entries if e.drawing for shape in e.drawing.shapes}
    drawn = {name for name in drawn if not _means_good(name)}
    unknown: dict[str, str] = {}
    for number, entry in enumerate(listing.entries):
        own = tags.get(entry.image, ())
        verdicts = {verdict for verdict in map(verdict_headed, own) if verdict is not None}
        if len(verdicts) > 1:
            what = f"the tags of {entry.image} say both good and defective. Remove one."
            listing.problems.add(entry.where, what)
        elif verdicts or drawn & set(own):
            listing.entries[number] = replace(entry, label=max(verdicts, default=1))
        elif _is_blank(entry) and not _says(files, place_in(files, entry.image).verdict):
            unknown = dict.fromkeys(own, entry.where) | unknown
    if unknown and listing.is_reviewed and not files.reading.layout:
        listing.problems.add(
            next(iter(unknown.values())),
            f"images without shapes have the tags {some(map(repr, sorted(unknown)))}, which may "
            "or may not mean a defect. Tag them good or defect too; or, if they are all good, "
            "name this --layout.",
        )


def judge_blanks(files: Files, listing: Listing) -> None:
    """An image without a shape is good, unless its label or its folder says otherwise."""
    entries, good, unmasked = [], [], []
    for entry in listing.entries:
        place, is_blank = place_in(files, entry.image), _is_blank(entry)
        by_folder = is_blank and entry.label == NO_LABEL
        verdict = place.verdict if by_folder and _says(files, place.verdict) else entry.label
        if by_folder and place.clash:
            listing.problems.add(entry.image, place.clash)
        elif is_blank and verdict == 1:
            unmasked.append(entry.image)
            entries += [replace(entry, label=1, drawing=None)] * (listing.kind == "defect")
        else:
            good += [entry.image] * (not entry.where and verdict != 0)
            entries.append(entry if listing.kind == "defect" else replace(entry, label=NO_LABEL))
    listing.entries = entries
    listing.presumed.update(good)
    if unmasked:
        fate = "count as defective" if listing.kind == "defect" else "are left out"
        listing.notes.append(
            f"{len(unmasked)} images have no shape, though their folder or tag names a defect. "
            f"They {fate}: {some(unmasked, 3)}."
        )


def _means_good(name: str) -> bool:
    return is_background(name) or verdict_named(name) == 0


def refuse_shares(listing: Listing) -> None:
    """For formats that count pixels. Shares of the image would each mark its corner pixel."""
    drawn = [(e, shape) for e in listing.entries if e.drawing for shape in e.drawing.shapes]
    points = [(entry, shape.numbers) for entry, shape in drawn if shape.is_in_pixels]
    tiny = [entry.where for entry, xy in points if np.abs(xy).max() < 2 and (xy % 1).any()]
    if 2 * len(tiny) > len(points):
        raise UserError(
            f"{some(dict.fromkeys(tiny), 3)}: the coordinates look like shares of the image, from "
            "0 to 1, but this format counts pixels. Multiply them by the width and height."
        )


def name_classes(listing: Listing, declared: Sequence[str] = ()) -> None:
    """The background, then the declared classes in their order, then the others by name."""
    shapes = [shape for e in listing.entries if e.drawing for shape in e.drawing.shapes]
    used = {shape.name for shape in shapes}
    every = list(dict.fromkeys([*declared, *sorted(used)]))
    drawn = {name: IGNORE_INDEX for name in every if name == "__ignore__"}
    for name in every:
        if _means_good(name) if listing.kind == "defect" else words(name) == ["background"]:
            drawn[name] = 0
    if blank := [repr(name) for name in drawn if name in used and not drawn[name]]:
        listing.notes.append(f"Shapes of the class {some(blank)} count as background.")
    names = [name for name in every if name not in drawn]
    if len(names) > _MOST_CLASSES or listing.kind == "defect":
        names = [name for name in names if name in used]
    if not names and listing.kind == "segmentation" and not listing.classes.expected:
        listing.problems.raise_if_any()
        raise UserError("The annotations hold no shape, so there is no class. Export them again.")
    if len(names) > _MOST_CLASSES:
        raise UserError(f"The annotations use over {_MOST_CLASSES} classes. Merge some of them.")
    if boxes := sum(shape.is_box for shape in shapes):
        listing.notes.append(
            f"{boxes} of {len(shapes)} shapes are boxes. Their masks are the filled boxes, and so "
            "larger than what they mark."
        )
    drawn |= {name: index for index, name in enumerate(names, 1)}
    known = Classes(("background", *names), file="the annotations", ignores=True, drawn=drawn)
    listing.used.update(listing.classes.sources)
    listing.classes = replace(known, expected=listing.classes.expected)
