"""Makes a layout of a function that parses one tool's export into annotations."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from towers.data.io.files import Files
from towers.data.io.problems import BadFile, some
from towers.data.io.shapes import Drawing, Shape, Size
from towers.data.io.storage import Unreachable
from towers.data.layouts.annotations import collecting
from towers.data.layouts.annotations.finding import image_of, namesakes, split_of
from towers.data.layouts.columns import RESULTS, verdict_headed
from towers.data.layouts.formats import first_for, layout_of
from towers.data.layouts.layout import WRITTEN, Layout
from towers.data.layouts.places import place_in
from towers.data.scan.listing import Entry, Listing
from towers.data.source import SPLITS
from towers.errors import UserError

_FEW = 10  # Among more files, one that is called like an image speaks of that image alone.


@dataclass(slots=True)
class Annotation:
    """What an export says of one image."""

    image: str  # As it is written there. Empty if the file is called like its image.
    size: Size | None = None
    shapes: list[Shape] = field(default_factory=list)
    tags: list[str] = field(default_factory=list)  # Of the whole image.
    split: str | None = None
    fault: str = ""

    @contextmanager
    def reading(self, part: str) -> Iterator[None]:
        """A fault in one part spoils this image, and not the whole export."""
        try:
            yield
        except UserError as error:
            self.fault = self.fault or f"{part}: {error}"


@dataclass(frozen=True)
class Export:
    annotations: Sequence[Annotation]
    classes: Sequence[str] = ()  # Those that it declares, in their order.
    orphans: Sequence[str] = ()  # What is wrong with each shape that names no known image.
    doubt: str = ""  # Why it may be misread. Naming the layout overrules that.


@dataclass(frozen=True)
class _Reader:
    layout: str
    suffix: str
    parse: Callable[[str], Export | None]  # None for a file that labels nothing.
    file_an_image: bool

    def exports(self, files: Files) -> dict[str, Export | UserError | None]:
        names = [name for name in files.with_suffix(self.suffix) if files.chosen in (None, name)]
        if self.file_an_image and first_for(files, self.layout, names):
            names = collecting.files_for_images(files, self.suffix, self.layout)
        else:
            names = [name for name in names if len(names) < _FEW or not namesakes(files, name)]
            names = [name for name in names if files.chosen or not RESULTS.search(name)]
            names = [name for name in names if layout_of(files, name) == self.layout]
        found: dict[str, Export | UserError | None] = {}
        for name in names:
            try:
                found[name] = self.parse(files.text(name))
            except Unreachable:
                raise
            except UserError as error:
                found[name] = error
        return found

    def fits(self, files: Files, kind: str) -> str:
        exports = {name: one for name, one in files.once(self.exports).items() if one}
        every = [a for one in exports.values() if isinstance(one, Export) for a in one.annotations]
        tags = {tag for annotation in every for tag in annotation.tags}
        if tags and not any(annotation.shapes for annotation in every):
            are_verdicts = None not in map(verdict_headed, tags) or bool(files.reading.layout)
            suits = kind == "classification" or (kind == "defect" and are_verdicts)
        else:
            suits = kind != "classification" or bool(tags and files.reading.layout)
        return f"the images are annotated in {some(exports, 3)}" if exports and suits else ""

    def read(self, files: Files, listing: Listing) -> None:
        samples, declared = _Samples(files, listing), list[str]()
        exports = files.once(self.exports)
        for name, export in exports.items():
            if isinstance(export, UserError):
                listing.used.add(name)
                listing.problems.record(
                    name, BadFile(str(export)) if self.file_an_image else export
                )
            elif export is None or (
                listing.is_reviewed and len(exports) > 1 and _is_withheld(name, export)
            ):
                listing.set_aside.add(name)
            else:
                if export.doubt and not files.reading.layout:
                    advice = f"Convert them; or, if they are right, give --layout {self.layout}."
                    raise UserError(f"{name}: {export.doubt}. {advice}")
                declared += export.classes
                samples.add(name, export)
        listing.entries = samples.sound()
        if not listing.entries and not listing.problems.skipped:
            listing.problems.raise_if_any()
            raise UserError(f"{some(sorted(listing.used))} lists no image. Export it again.")
        if listing.kind == "classification":
            _classify(listing, samples.tags)
        else:
            collecting.label_by_tags(files, listing, samples.tags)
            collecting.refuse_shares(listing)
            collecting.judge_blanks(files, listing)
            collecting.name_classes(listing, declared)


def _is_withheld(name: str, export: Export) -> bool:
    """A test split's file without a single mark lists images whose labels are not public."""
    is_blank = all(
        one.image and not (one.shapes or one.tags or one.fault) for one in export.annotations
    )
    return is_blank and _split(name) == "test"


class _Samples:
    """Those of all files of one export."""

    def __init__(self, files: Files, listing: Listing) -> None:
        self._files, self._listing = files, listing
        self._entries: dict[tuple[str, str], Entry] = {}
        self._failed: set[str] = set()
        self.tags: dict[str, list[str]] = {}

    def add(self, name: str, export: Export) -> None:
        listing = self._listing
        listing.used.add(name)
        for fault in export.orphans:
            listing.lose(name, BadFile(fault))
        for annotation in export.annotations:
            with listing.problems.at(name):
                entry = _entry(self._files, name, annotation)
                if annotation.fault:
                    self._failed.add(entry.image)
                    raise BadFile(f"{entry.image}, {annotation.fault}")
                _join(self._entries, entry)
                self.tags.setdefault(entry.image, []).extend(annotation.tags)
                if export.orphans and not (annotation.shapes or annotation.tags):
                    listing.presumed.add(entry.image)

    def sound(self) -> list[Entry]:
        return [entry for entry in self._entries.values() if entry.image not in self._failed]


def _entry(files: Files, name: str, annotation: Annotation) -> Entry:
    image = image_of(files, name, annotation.image)
    named = _split(name) if annotation.image else split_of(name)
    split = annotation.split or named or place_in(files, image).split or "train"
    return Entry(
        image, split=split, where=name, drawing=Drawing(annotation.shapes, annotation.size)
    )


def _split(name: str) -> str | None:
    return split_of(f"{name.rpartition('.')[0]}/")


def _join(entries: dict[tuple[str, str], Entry], entry: Entry) -> None:
    """An image that one file lists twice has the shapes of both. Only two splits may share one."""
    keys = ((entry.image, split) for split in (entry.split, *SPLITS))
    earlier = next((entries[key] for key in keys if key in entries), entry)
    if earlier is entry or (
        earlier.split != entry.split and _split(earlier.where) and _split(entry.where)
    ):
        entries[entry.image, entry.split] = entry
    elif earlier.where != entry.where:
        raise UserError(
            f"it and {earlier.where} both annotate {entry.image}. Keep one, or give that file "
            "itself as --data_dir."
        )
    elif earlier.drawing and entry.drawing:
        drawing = replace(entry.drawing, shapes=[*earlier.drawing.shapes, *entry.drawing.shapes])
        entries[entry.image, earlier.split] = replace(earlier, drawing=drawing)


def _classify(listing: Listing, tags: dict[str, list[str]]) -> None:
    entries, listing.entries = listing.entries, []
    for entry in entries:
        if len(own := set(tags[entry.image])) == 1:
            listing.add(entry.image, label=own.pop(), split=entry.split)
        else:
            what = f"{entry.image} has the tags {sorted(own)}. Give it exactly one, its class."
            listing.problems.record(entry.where, BadFile(what))


def export_layout(
    name: str,
    title: str,
    example: str,
    parse: Callable[[str], Export | None],
    suffix: str = ".json",
    file_an_image: bool = False,
) -> Layout:
    """`formats.py` tells which files it reads."""
    reader = _Reader(name, suffix, parse, file_an_image)
    kinds = (*collecting.KINDS, "classification")
    return Layout(name, reader.read, kinds, title, example, reader.fits, WRITTEN)
