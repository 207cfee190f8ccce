"""What every reader returns: sources of samples, gathered into a data set."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from towers.data.io.options import Reading

if TYPE_CHECKING:
    from towers.data.io.pixels import PixelScale
    from towers.data.manifest import Manifest

Sample = dict[str, np.ndarray]

NO_LABEL = NO_KIND = -1
IGNORE_INDEX = 255
KIND_NAME = "kind_name"  # Among the records of an evaluation.
SPLITS = ("train", "val", "test")


@dataclass(frozen=True, slots=True)
class Known:
    """What is known of a sample without reading it. Readers of files fill it in."""

    size: tuple[int, int] | None = None  # Height and width.
    pixel_type: str = ""  # Of the file, such as "uint16".
    span: tuple[float, float] | None = None  # Its lowest and highest value, unless it is 8-bit.
    extremes: tuple[float, float] | None = None  # The same, with hot pixels and fill values.
    fits_bytes: bool = True  # Whether it can stand among 8-bit images.
    has_mask: bool = False  # Whether a file or an annotation gives it one.
    kind: int = NO_KIND  # Of its defect; the largest, if it has several.
    kind_name: str = ""  # Also of a kind that the run has not learnt, which has no number.
    classes: tuple[int, ...] = ()  # Those in its segmentation mask.
    original: str = ""  # The first of the images that are copies, or show the same part.


_NOTHING_KNOWN, _AS_USUAL = Known(), Reading()


class Source(ABC):
    """Samples that can be read in any order, from any thread.

    `labels` holds one class index a sample, or NO_LABEL. Samples of one group, such as the
    pictures of one part, never land on two sides of a split. Names identify samples in reports.
    """

    channels: int | None = None  # The most that any image has, where that is known.
    is_stream = False  # Then its samples are only the head of what training takes.

    def __init__(
        self,
        labels: Sequence[int] | np.ndarray,
        names: Sequence[str] | None = None,
        groups: Sequence[str] | None = None,
    ) -> None:
        self.labels = np.asarray(labels, np.int64)
        self.names = [str(i) for i in range(len(labels))] if names is None else list(names)
        self.groups = self.names if groups is None else list(groups)

    def __len__(self) -> int:
        return len(self.labels)

    @abstractmethod
    def get(self, index: int) -> Sample:
        """One sample's arrays, at their own size.

        "image" is [height, width, 1 or 3], uint8 and RGB. "mask" is [height, width] and uint8:
        0 or 1 for defects, class indices or IGNORE_INDEX for segmentation. A defective image
        without a mask leaves "mask" out. The pipeline adds "label" from `labels`, and passes
        any other array to the model unchanged.

        Defect data with several kinds adds "kind", the image's kind or NO_KIND, and "kind_mask",
        which holds k + 1 on defects of kind k. "ignored" is 1 on pixels that are not labelled.
        """

    def content_key(self, index: int) -> str:
        """Cheap text that differs when the sample's content does; empty when it is unknown."""
        return ""

    def lacks_mask(self, index: int) -> bool:
        """Whether this is a defect without a mask, where that is known without reading it."""
        return False

    def known(self, index: int) -> Known:
        return _NOTHING_KNOWN


def lacking_masks(source: Source) -> np.ndarray:
    return np.array([source.lacks_mask(index) for index in range(len(source))], bool)


class Pool(Source):
    """Samples of other sources, each given by its source and its index there."""

    def __init__(
        self, places: Sequence[tuple[Source, int]], names: Sequence[str], groups: Sequence[str]
    ) -> None:
        super().__init__([source.labels[index] for source, index in places], names, groups)
        self._sources, self._indices = [one for one, _ in places], [index for _, index in places]
        channels = {source.channels or 0 for source in self._sources}
        self.channels = max(channels) if channels and all(channels) else None

    def get(self, index: int) -> Sample:
        return self._sources[index].get(self._indices[index])

    def content_key(self, index: int) -> str:
        return self._sources[index].content_key(self._indices[index])

    def lacks_mask(self, index: int) -> bool:
        return self._sources[index].lacks_mask(self._indices[index])

    def known(self, index: int) -> Known:
        return self._sources[index].known(self._indices[index])


class Subset(Pool):
    """Some samples of another source."""

    def __init__(self, source: Source, indices: Sequence[int] | np.ndarray) -> None:
        names, groups = ([each[i] for i in indices] for each in (source.names, source.groups))
        super().__init__([(source, int(index)) for index in indices], names, groups)
        self.channels = source.channels


@dataclass(frozen=True)
class Findings:
    """What reading a folder found out, beside its samples."""

    layout: str  # As --layout names it.
    reason: str
    unused: tuple[str, ...] = ()
    skipped: tuple[str, ...] = ()  # What was wrong with each file that --skip_bad left out.
    kind: str = ""  # Of the data.


@dataclass(frozen=True, kw_only=True)
class Dataset:
    """The splits of one data set, and what reports need to know of it."""

    train: Source
    val: Source | None = None
    test: Source | None = None
    unlabelled: Source | None = None  # For the defect task. Only gradient steps see them.
    class_names: tuple[str, ...] = ()
    name: str = "data"
    layout: str = "custom"
    palette: tuple[tuple[int, int, int], ...] = ()
    synthetic: bool = False
    notes: tuple[str, ...] = ()  # Shown to the user before training, and beside every figure.
    kind_names: tuple[str, ...] = ()  # Of defects. Empty where there is only one kind.
    reading: Reading = _AS_USUAL  # What was said of how to read and split it.
    pixel_scale: PixelScale | None = None  # That which its image files have been given.
    findings: Findings | None = None  # None unless a layout has read it from files.
    manifest: Manifest | None = None  # What a run stores, to read those files alike later.

    @property
    def splits(self) -> Mapping[str, Source]:
        sources = zip(SPLITS, (self.train, self.val, self.test), strict=True)
        return {name: source for name, source in sources if source is not None and len(source)}
