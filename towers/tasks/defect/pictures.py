"""What a defect model's maps say about one picture, at that picture's own size."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from towers.data.geometry.frames import Frame
from towers.data.source import NO_KIND
from towers.tasks.defect.pixel_ranking import count_pixels

if TYPE_CHECKING:
    from towers.tasks.base import Arrays

HEAT_MAPS = ("outline", "mask")  # The sharper first.
KIND_MAPS = ("kinds", "kind_masks")
NOT_JUDGED = -1


def heat_of(prediction: Arrays) -> np.ndarray:
    return _maps(prediction, HEAT_MAPS, further_axes=0)[0]


def kinds_of(prediction: Arrays) -> np.ndarray | None:
    return next(iter(_maps(prediction, KIND_MAPS, further_axes=1)), None)


def _maps(prediction: Arrays, names: Sequence[str], further_axes: int) -> list[np.ndarray]:
    """A model may use one of these names for something that is no map."""
    rank = len(prediction["mask"].shape) + further_axes
    return [prediction[n] for n in names if n in prediction and len(prediction[n].shape) == rank]


def pixel_counts(sample: Arrays, prediction: Arrays, outside: np.ndarray | None) -> np.ndarray:
    """For `pixel_auroc`. A defective picture without a mask adds nothing."""
    size = sample["image"].shape[:2]
    counts = np.full(size, "mask" in sample or not sample["label"])
    if "ignored" in sample:
        counts &= sample["ignored"] == 0
    if outside is not None:
        counts &= ~outside
    is_defect = sample["mask"] > 0 if "mask" in sample else np.zeros(size, bool)
    return count_pixels(Frame.of(prediction).smooth(heat_of(prediction)), is_defect, counts)


def judged_kind(sample: Arrays, prediction: Arrays) -> tuple[int, int]:
    """The picture's true kind, and 1 if its strongest region has the right one, else 0.

    Where a picture has defects of several kinds, the one under that region is the right one.
    """
    kind = true = int(sample.get("kind", NO_KIND))
    if kind == NO_KIND or not prediction["region_total"] or kinds_of(prediction) is None:
        return kind, NOT_JUDGED
    if "kind_mask" in sample:
        x, y, width, height = (prediction[f"region_{n}"][0] for n in ("x", "y", "width", "height"))
        under = sample["kind_mask"][y : y + height, x : x + width]
        true = int(np.bincount(under[under > 0]).argmax()) - 1 if under.any() else kind
    return kind, int(prediction["region_kind"][0] == true)
