"""Measures a data set's value range, and gives its images the scale of a run."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from towers.data.io.pixels import PixelScale, Range, joined
from towers.data.io.problems import BadFile, Problems, naming, some
from towers.data.scan.classes import DEFECT_CLASSES
from towers.data.source import Dataset, Sample, Source, Subset
from towers.data.splits.pooling import pooled
from towers.errors import UserError

_LEAST_SHARE = 0.1  # Of the range, which the median image should fill.


class _Scaled(Subset):
    def __init__(self, source: Source, indices: list[int], scale: PixelScale) -> None:
        super().__init__(source, indices)
        self._scale = scale

    def get(self, index: int) -> Sample:
        sample = super().get(index)
        with naming(self.names[index]):
            return sample | {"image": self._scale(sample["image"])}


def measure_scale(dataset: Dataset, given: Range | None) -> PixelScale:
    """The scale of a new run. Only images from files have one; arrays are never rescaled."""
    source = dataset.train or pooled(dataset)
    known = [source.known(index) for index in range(len(source))]
    if given and not any(one.pixel_type for one in known):
        raise UserError(
            "--value_range applies to image files, and this data has none. Scale the arrays "
            "yourself, to floats from 0 to 1."
        )
    spans = [one.span for one in known if one.span]
    # A few deep files among 8-bit ones must fit those, and the other way round.
    is_deep = 2 * sum(not one.fits_bytes for one in known) > len(known) or len(spans) == len(known)
    if given or not (spans and is_deep):
        return PixelScale(given, takes_bytes=not (spans and is_deep))
    low, high = joined(spans)
    least, most = joined([one.extremes or one.span for one in known if one.span])
    # Defects will lie outside what good parts show. What is clipped may be a defect too, and
    # must not look like the brightest or darkest of the rest.
    margin, good_only = (high - low) / 2, dataset.reading.good_only
    below, above = margin * (good_only or least < low), margin * (good_only or most > high)
    return PixelScale((low - below, high + above), takes_bytes=False)


def _on_contrast(dataset: Dataset, value_range: Range) -> list[str]:
    """Names the images that stretch the range, unless a defect in them does."""
    source = dataset.train or pooled(dataset)
    spans = {i: span for i in range(len(source)) if (span := source.known(i).span)}
    if not spans:
        return []
    lows, highs = np.array(list(spans.values())).T
    width = float(np.median(highs - lows))
    share = width / (value_range[1] - value_range[0])
    if not 0 < share < _LEAST_SHARE:
        return []
    low, high = float(np.median(lows)), float(np.median(highs))
    start, stop = low - 2 * width, high + 2 * width
    has_defects, names = dataset.class_names == DEFECT_CLASSES, []
    for index, (least, most) in spans.items():
        is_far = max(least, value_range[0]) < start or min(most, value_range[1]) > stop
        is_defect = has_defects and source.labels[index] == 1 and least <= high and most >= low
        names += [source.names[index]] * (is_far and not is_defect)
    if not names:
        return []
    return [
        f"Warning: a typical image has values from {low:g} to {high:g}, and so fills only "
        f"{share:.1%} of that range. {len(names)} images stretch it: {some(names, 3)}. Remove "
        "them if they are faulty, or give a narrower --value_range."
    ]


def scaled(dataset: Dataset, scale: PixelScale, is_own: bool = True) -> Dataset:
    """Images far from the scale are refused, unless they are of the run's `own` data."""
    problems, far = Problems(f"The data {dataset.name}", dataset.reading.skip_bad), []
    splits: dict[str, Any] = {}
    for split, source in dataset.splits.items():
        known = [source.known(index) for index in range(len(source))]
        if not any(one.span or (one.pixel_type and scale.value_range) for one in known):
            continue
        kept = []
        for index, one in enumerate(known):
            try:
                if scale.takes_bytes and not one.fits_bytes:
                    scale(source.get(index)["image"])  # Raises, with the image's values.
                scale.check(one.pixel_type, one.span)
            except UserError as error:
                if not (is_own and one.span and not scale.takes_bytes):
                    problems.record(source.names[index], BadFile(str(error)))
                    continue
                far.append(source.names[index])
            kept.append(index)
        splits[split] = _Scaled(source, kept, scale)
    problems.raise_if_any()
    notes, found = problems.notes(), dataset.findings
    found = found and replace(found, skipped=(*found.skipped, *problems.skipped))
    if scale.value_range:
        low, high = (
            np.format_float_positional(v, 7, fractional=False, trim="-") for v in scale.value_range
        )
        notes.append(f"Values from {low} to {high} reach the model as 0 to 1 (--value_range).")
        notes += _on_contrast(dataset, scale.value_range) if is_own else []
    if far:
        notes.append(
            f"{len(far)} images lie far outside that range, and are blank: {some(far, 3)}."
        )
    return replace(
        dataset, **splits, pixel_scale=scale, findings=found, notes=(*dataset.notes, *notes)
    )
