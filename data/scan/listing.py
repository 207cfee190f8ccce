"""What a layout says of a data set, before any image has been looked at."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from towers.data.io.problems import BadFile, Problems, some
from towers.data.io.shapes import Drawing
from towers.data.scan.classes import Classes
from towers.data.source import NO_LABEL, SPLITS
from towers.errors import UserError


class Store(Protocol):
    """Encoded images by name: a folder, a zip or TFRecords."""

    def read(self, name: str) -> bytes: ...


@dataclass(frozen=True, slots=True)
class Entry:
    """One sample. A defect label that is left out comes from the masks or the drawing."""

    image: str
    masks: tuple[str, ...] = ()  # Several are joined.
    label: int = NO_LABEL
    group: str = ""
    split: str = "train"
    where: str = ""  # The list and line that name it.
    kind: str = ""  # Of its defect.
    folder: str = ""  # One that may stand for a part, or for a kind of defect.
    drawing: Drawing | None = None


@dataclass
class Listing:
    """A layout's `read` fills it in. A user's own layout needs only `add` and `notes`."""

    kind: str  # Of the data: "defect", "classification" or "segmentation".
    store: Store
    classes: Classes
    problems: Problems
    entries: list[Entry] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    folders_may_be_parts: bool = True
    used: set[str] = field(default_factory=set)  # The lists and annotations that were read.
    set_aside: set[str] = field(default_factory=set)  # Understood, and of no sample.
    orphans: list[str] = field(default_factory=list)  # They mark an image, but not which.
    presumed: set[str] = field(default_factory=set)  # Images labelled for want of anything else.
    is_reviewed: bool = True  # Otherwise it is taken as it is, since a run was trained on it so.
    masks_are_ours: bool = False  # `towers prepare` wrote them, so their convention is known.
    labels: dict[int, str] = field(default_factory=dict)  # As `add` got them, by entry.

    def add(
        self,
        image: str,
        *,
        label: str | int | None = None,
        mask: str | Sequence[str] | None = None,
        kind: str = "",
        group: str = "",
        split: str = "train",
    ) -> None:
        """One sample, by the names of its files. `label` is a class, or good or defect."""
        if split not in SPLITS:
            raise UserError(f"The split of {image} is {split!r}. Give train, val or test.")
        if label is not None:
            self.labels[len(self.entries)] = str(label)
        masks = (mask,) if isinstance(mask, str) else tuple(mask or ())
        self.entries.append(Entry(image, masks, group=group, split=split, kind=kind))

    def lose(self, where: str, error: UserError) -> None:
        """Records an annotation or a mask whose image is not known."""
        self.problems.record(where, error)
        self.orphans.append(where)

    def files_used(self) -> set[str]:
        own = (name for entry in self.entries for name in (entry.image, *entry.masks))
        return {*self.used, *self.classes.sources, *own}

    def in_doubt(self) -> set[str]:
        """The presumed images, once any file may be theirs. Each is listed as left out."""
        if not (self.orphans and self.is_reviewed):
            return set()
        cause = f"its label may lie in {some(self.orphans, 2)}. Mend or remove that."
        if all(entry.image in self.presumed for entry in self.entries):
            for line in self.problems.skipped:
                self.problems.add("", line)
            self.problems.skipped.clear()
            self.problems.raise_if_any("No image has a label that is sure without these files.")
        left_out = self.presumed if self.problems.skipped else set()  # Or the command stops.
        for image in sorted(left_out):
            self.problems.record(image, BadFile(cause))
        return left_out
