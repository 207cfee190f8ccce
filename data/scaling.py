"""Measures a data set's value range, and gives its images the scale of a run."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from towers.data.pooling import pooled
from towers.data.reading.pixels import PixelScale, Range, joined
from towers.data.reading.problems import BadFile, Problems, naming, some
from towers.data.source import Dataset, Sample, Source, Subset
from towers.errors import UserError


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
    # Defects will lie outside what good parts show.
    margin = (high - low) / 2 * dataset.reading.good_only
    return PixelScale((low - margin, high + margin), takes_bytes=False)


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
    if far:
        notes.append(
            f"{len(far)} images lie far outside that range, and are blank: {some(far, 3)}."
        )
    return replace(
        dataset, **splits, pixel_scale=scale, findings=found, notes=(*dataset.notes, *notes)
    )
