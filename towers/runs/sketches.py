"""Made-up inputs, and a few numbers that stand for what some code makes of them."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from towers.data.geometry.roles import CLASS_MASKS, DEFECT_EXTRAS, PADDING
from towers.data.splits.held_out import PART

Sketches = dict[str, list[float]]  # By the name of what each stands for.

_PROJECTIONS = 6
# Far above another CPU's rounding, and far below the effect of another layer or activation.
_RELATIVE, _ABSOLUTE = 5e-3, 1e-6


def generator() -> np.random.RandomState:
    """NumPy never changes this one's draws, as it may those of its newer ones."""
    return np.random.RandomState(0)


def made_up_batch(
    specs: Mapping[str, tf.TensorSpec], rows: int, classes: int, wide: bool = False
) -> dict[str, np.ndarray]:
    """Its first sample has a defect, or the second class. No other index but 0 is sure to exist.

    A `wide` one also has negative numbers and the index 1, which not every model can take.
    """
    batch = {name: _drawn(name, spec, rows) for name, spec in specs.items()}
    for name in widened(specs) if wide else ():
        values = -2 * generator().standard_normal(batch[name].shape)  # The first few are negative.
        batch[name] = (values if specs[name].dtype.is_floating else values > 0).astype(
            batch[name].dtype
        )
    for name in {"label", "mask", "kind_mask"} & set(batch) if classes > 1 else ():
        patch = (slice(side // 4, side // 2 + 1) for side in batch[name].shape[1:])
        batch[name][(slice(1), *patch)] = 1
    return batch | ({"has_mask": np.ones_like(batch["has_mask"])} if "has_mask" in batch else {})


def widened(specs: Mapping[str, tf.TensorSpec]) -> list[str]:
    """The user's own numbers, of which nothing is known."""
    known = {"label", "has_mask", "kind", PADDING, PART, *CLASS_MASKS, *DEFECT_EXTRAS}
    numbers = (name for name, spec in specs.items() if spec.dtype not in (tf.string, tf.uint8))
    return [name for name in numbers if name not in known]


def _drawn(name: str, spec: tf.TensorSpec, rows: int) -> np.ndarray:
    shape, rng = (rows, *spec.shape), generator()
    if spec.dtype == tf.string:
        return np.full(shape, b"text", object)
    values = rng.random_sample(shape)
    if name == "image":  # Patches under fine noise, so that coarse and fine layers both have work.
        down, across = (np.arange(side) * 5 // side for side in shape[1:3])
        values = 0.15 * values + 0.85 * rng.rand(rows, 5, 5, shape[3])[:, down][:, :, across]
    scale = 1 if spec.dtype.is_floating else 255 * (name == "image")
    return np.asarray(values * scale, spec.dtype.as_numpy_dtype)


def sketch(values: np.ndarray) -> list[float]:
    """Their root mean square, and projections on the same scale. Empty unless all is finite."""
    flat, rng = np.ravel(values).astype(np.float64), generator()
    if not (flat.size and np.isfinite(flat).all()):
        return []
    signs = (2 * rng.randint(0, 2, flat.size, np.int8) - 1 for _ in range(_PROJECTIONS))
    parts = np.array([np.linalg.norm(flat), *(flat @ each for each in signs)]) / flat.size**0.5
    return [float(f"{part:.6g}") for part in parts]


def differing(then: Sketches, now: Sketches) -> list[str]:
    """The names in `then` whose sketch is gone, or has moved by more than rounding."""

    def agree(old: list[float], new: list[float]) -> bool:
        room = _RELATIVE * old[0] + _ABSOLUTE
        return len(old) == len(new) and np.allclose(old, new, rtol=0, atol=room)

    return [name for name, old in then.items() if old and not agree(old, now.get(name, []))]


def steady(first: Sketches, second: Sketches) -> Sketches:
    """Without what is random by itself, and so could not tell a change."""
    return {name: one for name, one in first.items() if one and second.get(name) == one}
