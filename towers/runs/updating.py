"""An update: a run that starts from another, on data that has grown since."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np

from towers.config.settings import AIMS, Settings
from towers.data.io.problems import some
from towers.data.source import SPLITS, Dataset, Source, Subset
from towers.data.splits.drawing import units_of
from towers.data.splits.leaks import image_keys
from towers.data.splits.pooling import pooled
from towers.errors import UserError
from towers.runs.checkpoints import CALIBRATED_ON
from towers.runs.folder import RunFolder
from towers.runs.split_list import Row

_OF_THE_LINE = ("tile", "roi", "min_area", "pixel_size", "target_recall", "false_alarm_rate")
# A setting is not carried over if the user gives one that takes its place.
_RIVALS = {
    "tile": ("scale", "image_size"),
    "target_recall": ("false_alarm_rate",),
    "false_alarm_rate": ("target_recall",),
}


def continued(dataset: Dataset, settings: Settings, good_only: bool = False) -> Dataset | None:
    """The data in the splits of --init_from's run, or None if that had none of these pictures.

    With `good_only`, new defects test, since training has no use for them.
    """
    if not settings.init_from or settings.folds_file or dataset.train.is_stream:
        return None
    rows, source = RunFolder.existing(settings.init_from).split(), pooled(dataset)
    # Where a picture was in several splits, the one that made most of it wins.
    earlier = {
        row.picture: split
        for split in reversed(range(len(SPLITS)))
        for row in rows
        if row.split == SPLITS[split]
    }
    old = np.array([earlier.get(key, -1) if key else -1 for key in image_keys(source)])
    _refuse_displaced(dataset, source, rows)
    _refuse_contradictions(source, rows)
    if (is_new := old < 0).all():
        return None
    given = [SPLITS.index(name) for name, each in dataset.splits.items() for _ in each.names]
    splits = np.where(is_new, given, old)
    for unit in map(np.array, units_of(source)):
        if (known := old[unit][~is_new[unit]]).size:  # A new picture of an old part joins it.
            splits[unit[is_new[unit]]] = known.min()
        elif good_only and (source.labels[unit] > 0).all() and not splits[unit].any():
            splits[unit] = SPLITS.index("test")
    members = {name: np.flatnonzero(splits == number) for number, name in enumerate(SPLITS)}
    counts = (f"{n} {name}" for name, each in members.items() if (n := is_new[each].sum()))
    note = (
        f"{(~is_new).sum()} pictures keep their splits from {settings.init_from}. "
        f"New ones: {', '.join(counts) or 'none'}."
    )
    if gone := len(earlier.keys() - set(image_keys(source))):
        note += f" {gone} of its pictures are gone, or were saved again and count as new."
    parts: dict[str, Any] = {
        name: Subset(source, each) if len(each) or name == "train" else None
        for name, each in members.items()
    }
    return replace(dataset, **parts, notes=(*dataset.notes, note))


def _refuse_displaced(dataset: Dataset, source: Source, rows: list[Row]) -> None:
    """Added files may have had the data read in another layout, which passes over old ones."""
    unused = set(dataset.findings.unused) if dataset.findings else set()
    if not unused or dataset.reading.layout:
        return
    lost = [row.sample for row in rows if row.sample in unused]
    defects = {
        (row.sample, row.picture): row for row in rows if row.label in dataset.class_names[1:]
    }
    for index, key in enumerate(image_keys(source)):
        row = defects.get((source.names[index], key))
        if row and source.lacks_mask(index) and row.checksum != source.content_key(index):
            lost.append(f"the mask of {row.sample}")
    if lost:
        raise UserError(
            f"The data is now read as {dataset.layout}, which passes over what the run of "
            f"--init_from learnt from: {some(lost, 3)}. Keep all labels in one form. To go on "
            "without those, name the --layout."
        )


def _refuse_contradictions(source: Source, rows: list[Row]) -> None:
    """A corrected copy of an old picture may have been added beside it."""
    counts, first = Counter(row.picture for row in rows), dict[str, int]()
    for index, key in enumerate(image_keys(source)):
        other = first.setdefault(key, index)
        if key and counts[key] == 1 and source.labels[other] != source.labels[index]:
            raise UserError(
                f"{source.names[other]} and {source.names[index]} are one picture with two labels. "
                "Remove the wrong one."
            )


def carried_over(origin: RunFolder, given: set[str]) -> dict[str, Any]:
    """The settings by which that run inspects the same line, but for those that are `given`."""
    stored = dict(origin.settings().run)
    stored |= {"roi": origin.roi_path} if stored.get("roi") else {}
    if CALIBRATED_ON in (fitted := origin.checkpoints.load(best=True)[0].record.calibration):
        stored |= {name: fitted.get(name) for name in AIMS}
    return {
        name: stored[name]
        for name in _OF_THE_LINE
        if stored.get(name) is not None and not given & {name, *_RIVALS.get(name, ())}
    }
