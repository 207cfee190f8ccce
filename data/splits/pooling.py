"""Samples of several splits as one source."""

from __future__ import annotations

from towers.data.source import Dataset, Pool, Source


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
