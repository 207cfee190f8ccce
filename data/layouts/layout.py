"""The contract of a layout. Imports no TensorFlow."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from towers.data.io.files import Files
    from towers.data.scan.listing import Listing
    from towers.data.source import Dataset

KINDS = ("defect", "classification", "segmentation")

# Ranks. What says more about itself outranks what says less.
RECORDS, WRITTEN, FOLDERS, LAST_RESORT = 30, 20, 10, 0


def _always(files: Files, kind: str) -> str:
    return "it is the only one that was asked for"


@dataclass(frozen=True)
class Layout:
    """One way in which files make up a data set. `--layout file.py:NAME` uses one of your own.

    `read(files, listing)` calls `listing.add` for each sample. `files.names` are the paths below
    the data's folder, and `files.text(name)` and `files.read(name)` give a file's content.
    """

    name: str
    read: Callable[[Files, Listing], Dataset | None]
    kinds: tuple[str, ...] = KINDS  # The likeliest first.
    title: str = ""
    example: str = ""
    # Why files are in this layout, as a clause such as "train.txt lists images". Empty if not.
    fits: Callable[[Files, str], str] = _always
    rank: int = FOLDERS
