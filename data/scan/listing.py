"""What a layout says of a data set, before any image has been looked at."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from towers.data.io.problems import Problems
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
