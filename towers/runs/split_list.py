"""The list of a run's samples and their splits, and how data compares with it later."""

from __future__ import annotations

import csv
import io
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from towers.data.io.problems import some
from towers.data.io.writing import csv_heading, csv_line
from towers.data.source import SPLITS, Dataset, Pool, Source
from towers.errors import UserError

_MOST_NAMED = 20


class Row(NamedTuple):
    sample: str
    split: str
    label: str
    group: str
    checksum: str

    @property
    def picture(self) -> str:
        """The checksum without that of its mask."""
        return self.checksum.partition(":")[0]


class _Found(NamedTuple):
    source: Source
    position: int
    row: Row


@dataclass(frozen=True)
class Comparison:
    """Data beside the list."""

    listed: int
    found: list[tuple[str, _Found, bool]]  # Each with its split, and whether it is unchanged.
    missing: list[Row]
    added: list[str]

    @property
    def changed(self) -> list[str]:
        return [one.row.sample for _, one, is_same in self.found if not is_same]

    @property
    def is_mostly_same(self) -> bool:
        return 2 * (len(self.found) - len(self.changed)) > self.listed

    def differences(self) -> list[str]:
        names = {
            "missing or unreadable": [row.sample for row in self.missing],
            "changed": self.changed,
            "new": self.added,
        }
        return [f"{len(n)} {what}: {some(n, _MOST_NAMED)}" for what, n in names.items() if n]

    def applied_to(self, dataset: Dataset, keeps_changed: bool) -> Dataset:
        members = defaultdict[str, list[_Found]](list)
        for split, one, is_same in self.found:
            members[split] += [one] * (is_same or keeps_changed)
        splits = {
            split: Pool(
                [one[:2] for one in members[split]],
                [one.row.sample for one in members[split]],
                [one.row.group for one in members[split]],
            )
            for split in SPLITS
        }
        kept: dict[str, Any] = {
            split: one if len(one) or split == "train" else None for split, one in splits.items()
        }
        return replace(dataset, **kept)


def format_split(dataset: Dataset) -> str:
    lines = [csv_line(one.row) for one in _samples(dataset)]
    return b"".join([csv_heading(Row._fields), *lines]).decode()


def parse_split(content: bytes, path: str) -> list[Row]:
    try:
        heading, *rows = map(Row._make, csv.reader(io.StringIO(content.decode("utf-8-sig"), "")))
        if heading != Row._fields or not {row.split for row in rows} <= set(SPLITS) or not rows:
            raise ValueError("its heading or a split's name is wrong")
    except (ValueError, TypeError, csv.Error) as error:
        raise UserError(f"{path} is damaged ({error}). Restore it.") from None
    return rows


def compare(dataset: Dataset, rows: list[Row]) -> Comparison:
    samples, by_name = _samples(dataset), defaultdict(list)
    for number, one in enumerate(samples):
        by_name[_plain(one.row.sample)].append((number, one))
        if one.row.sample.isdigit():  # Folds pool the splits, which tells numbered samples apart.
            name, group = (f"{one.row.split}/{text}" for text in (one.row.sample, one.row.group))
            by_name[name].append(
                (number, one._replace(row=one.row._replace(sample=name, group=group)))
            )
    found, missing, taken = [], [], set()
    for row in rows:
        free = [pair for pair in by_name.get(_plain(row.sample), ()) if pair[0] not in taken]
        if not free:
            missing.append(row)
            continue
        # Lists may repeat a name, and arrays are numbered anew in each split.
        number, one = max(
            free, key=lambda p: (_is_same(p[1].row, row), p[1].row.split == row.split)
        )
        taken.add(number)
        found.append((row.split, one, _is_same(one.row, row)))
    left = [one for number, one in enumerate(samples) if number not in taken]
    if dataset.reading.good_only:  # Its training defects were never in the list.
        left = [one for one in left if one.source.labels[one.position] <= 0]
    return Comparison(len(rows), found, missing, [one.row.sample for one in left])


def _samples(dataset: Dataset) -> list[_Found]:
    names = dict(enumerate(dataset.class_names)) | {-1: ""}
    return [
        _Found(
            source, i, Row(name, split, names.get(label, str(label)), group, source.content_key(i))
        )
        for split, source in dataset.splits.items()
        for i, (name, label, group) in enumerate(
            zip(source.names, source.labels.tolist(), source.groups, strict=True)
        )
    ]


def _is_same(one: Row, other: Row) -> bool:
    return (_plain(one.label), _plain(one.checksum)) == (
        _plain(other.label),
        _plain(other.checksum),
    )


def _plain(text: str) -> str:
    """Alike before and after `csv_line` has made it safe for spreadsheets."""
    return str(text).encode(errors="backslashreplace").decode().lstrip("'")
