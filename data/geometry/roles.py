"""What each of a sample's arrays is, which decides how it is resized and moved."""

from __future__ import annotations

import numpy as np

from towers.data.source import Sample

CLASS_MASKS = ("mask", "kind_mask")
DEFECT_EXTRAS = ("kind_mask", "ignored")  # Beside "mask", where defect data has them.
PADDING = "padding"  # With a scale: 1 on the pixels that only mirror the image to fill the input.


def spatial_names(sample: Sample) -> list[str]:
    """The image, and all that has its height and width. These move together."""
    size = sample["image"].shape[:2] if "image" in sample else None
    return [
        name
        for name, values in sample.items()
        if values.ndim in (2, 3) and values.shape[:2] == size and values.dtype.kind in "buif"
    ]


def is_blended(name: str, values: np.ndarray) -> bool:
    """Measurements are interpolated. Whole numbers may be classes, and are picked."""
    is_picture = values.dtype == np.uint8 and values.ndim == 3
    return name == "image" or (name not in CLASS_MASKS and (values.dtype.kind == "f" or is_picture))
