"""Samples of several splits as one source."""

from __future__ import annotations

from collections.abc import Sequence

from towers.data.source import Dataset, Known, Sample, Source

Place = tuple[Source, int]


class Pool(Source):
    def __init__(
        self, places: Sequence[Place], names: Sequence[str], groups: Sequence[str]
    ) -> None:
        super().__init__([source.labels[index] for source, index in places], names, groups)
        self._places = places
        channels = {source.channels or 0 for source, _ in places}
        self.channels = max(channels) if channels and all(channels) else None

    def get(self, index: int) -> Sample:
        source, position = self._places[index]
        return source.get(position)

    def content_key(self, index: int) -> str:
        source, position = self._places[index]
        return source.content_key(position)

    def lacks_mask(self, index: int) -> bool:
        source, position = self._places[index]
        return source.lacks_mask(position)

    def known(self, index: int) -> Known:
        source, position = self._places[index]
        return source.known(position)


def pooled(dataset: Dataset) -> Source:
    splits = dataset.splits
    if len(splits) < 2:
        return next(iter(splits.values()), dataset.train)
    names: list[str] = []
    groups: list[str] = []
    for split, source in splits.items():
        # Samples that are merely numbered would share their names with another split's.
        is_numbered = source.groups == source.names and all(map(str.isdigit, source.names))
        prefix = f"{split}/" * is_numbered
        names += [prefix + name for name in source.names]
        groups += [prefix + group for group in source.groups]
    return Pool([(one, i) for one in splits.values() for i in range(len(one))], names, groups)
