"""How well a map ranks defect pixels above the others, in memory that no data set makes grow."""

from __future__ import annotations

import numpy as np

# A value's bin is the leading bits of its float32, so bins are 0.2% wide however small it is.
_DROPPED_BITS = 14
_BINS = (int(np.float32(1).view(np.int32)) >> _DROPPED_BITS) + 1
_PIXELS_AT_ONCE = 2**21


def count_pixels(heat: np.ndarray, is_defect: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Histograms of the map's values, [2, bins]: of good pixels, and of defects.

    `counts` is true for the pixels that take part.
    """
    histograms = np.zeros(2 * _BINS, np.int64)
    step = max(_PIXELS_AT_ONCE // heat.shape[1], 1)
    for rows in (slice(first, first + step) for first in range(0, len(heat), step)):
        bins = (heat[rows].astype(np.float32).view(np.int32) >> _DROPPED_BITS).clip(0, _BINS - 1)
        histograms += np.bincount((bins + _BINS * is_defect[rows])[counts[rows]], None, 2 * _BINS)
    return histograms.reshape(2, _BINS)


def pixel_auroc(histograms: np.ndarray) -> float | None:
    """The chance that a defect's pixel is above a good one. Within one bin, they tie."""
    good, defect = histograms.astype(np.float64)
    pairs = good.sum() * defect.sum()
    return float(np.sum(defect * (np.cumsum(good) - good / 2)) / pairs) if pairs else None
