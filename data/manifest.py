"""A data set as it was read: each sample's files or shapes, its label, and how to decode it.

A run stores this, so that its layout is detected once. As long as no file has changed, it gets the
same samples from any later release, whatever that would make of the folder.
"""

from __future__ import annotations

import functools
import os
import zlib
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from towers.data.io.files import Files
from towers.data.io.masks import Colour
from towers.data.scan.stored import Checked, Decoding, StoredSource
from towers.data.source import Dataset, Findings, Subset


@dataclass(frozen=True, kw_only=True)
class Manifest:
    samples: dict[str, list[Checked]]  # By the split that the data itself gives them.
    decoding: Decoding
    layout: str
    class_names: tuple[str, ...]
    kind_names: tuple[str, ...]
    palette: tuple[Colour, ...]
    notes: tuple[str, ...]
    findings: Findings
    asked: str  # Stands for the names of all files, and for what the user said of reading them.
    checksums: dict[str, int]  # Of each file that had a say.

    @classmethod
    def of(cls, files: Files, dataset: Dataset, used: set[str]) -> Manifest | None:
        """Returns None for samples that are no files of their own, such as packed arrays."""
        sources = {s: one for s, one in dataset.splits.items() if isinstance(one, StoredSource)}
        if not (sources and dataset.findings) or files.reading.classes:
            return None
        return cls(
            samples={split: list(source.samples) for split, source in sources.items()},
            decoding=next(iter(sources.values())).decoding,
            **{name: getattr(dataset, name) for name in _OF_A_DATASET},
            asked=_asked(files),
            checksums={
                name: files.checksums[name] for name in sorted(used & files.checksums.keys())
            },
        )

    def open(self, files: Files) -> Dataset | None:
        """Returns None if these are not the files that were read."""

        def is_same(name: str) -> bool:
            return zlib.crc32(files.read(name)) == self.checksums[name]

        if _asked(files) != self.asked:
            return None
        with closing(files.each(is_same, list(self.checksums))) as results:
            if not all(each is True for each in results):
                return None
        splits: dict[str, Any] = {
            s: StoredSource(files, part, self.decoding) for s, part in self.samples.items()
        }
        splits.setdefault("train", Subset(next(iter(splits.values())), []))
        return Dataset(**splits, **{name: getattr(self, name) for name in _OF_A_DATASET})

    def dump(self) -> bytes:
        return bytes(_adapter().dump_json(self, exclude_defaults=True))

    @staticmethod
    def parse(content: bytes) -> Manifest:
        """Raises ValueError if it is damaged."""
        manifest: Manifest = _adapter().validate_json(content)
        return manifest


_OF_A_DATASET = ("layout", "class_names", "kind_names", "palette", "notes", "findings")


def _asked(files: Files) -> str:
    reading = files.reading
    layout = reading.layout and os.path.basename(reading.layout)  # A run stores its whole path.
    asked = files.names, files.chosen, layout, reading.encoding, reading.skip_bad
    return f"{zlib.crc32(ascii(asked).encode()):08x}"


@functools.cache
def _adapter() -> Any:
    import pydantic  # Which `towers data` need not wait for.

    return pydantic.TypeAdapter(Manifest)
