"""Chooses the few patches that stand for all patches of the good images."""

from __future__ import annotations

import numpy as np

from towers.data.feeding.sampler import evenly_spaced

_SKETCH = 64  # Distances survive a random projection to this many numbers well enough to choose.
_MOST_TRIED = 64  # Images, for the usual distance.


def remember(patches: np.ndarray, count: int) -> tuple[np.ndarray, float]:
    """From [images, patches, channels]: `count` patches, and how far a good image's farthest lies.

    For that distance an image may use only the patches of the others, as a new image would.
    """
    images, each, channels = patches.shape
    candidates = patches.reshape(-1, channels)
    chosen = k_center_greedy(candidates, count)
    memory, owners, farthest = candidates[chosen], chosen // each, []
    for image in evenly_spaced(images, _MOST_TRIED):
        others, own = memory[owners != image].astype(float), patches[image].astype(float)
        if len(others):
            squares = (own**2).sum(1)[:, None] - 2 * own @ others.T + (others**2).sum(1)
            farthest.append(np.sqrt(max(squares.min(1).max(), 0)))
    # Identical images have no distance between them, and anything but rounding is then unusual.
    least = 0.01 * float(np.linalg.norm(memory, axis=1).mean()) + 1e-6
    return memory, max(float(np.quantile(farthest or [0], 0.9)), least)


def k_center_greedy(points: np.ndarray, count: int) -> np.ndarray:
    """Indices of points, each the farthest from all before it. Too few points are repeated."""
    # RandomState's draws are the same in every version of NumPy.
    projection = np.random.RandomState(0).standard_normal((points.shape[1], _SKETCH))
    sketches = (points - points.mean(axis=0)) @ projection.astype(np.float32)
    norms, nearest = (sketches**2).sum(axis=1), np.full(len(points), np.inf, np.float32)
    chosen = [int(norms.argmax())]
    while len(chosen) < min(count, len(points)):
        last = chosen[-1]
        np.minimum(nearest, norms - sketches @ (2 * sketches[last]) + norms[last], out=nearest)
        nearest[last] = -np.inf
        chosen.append(int(nearest.argmax()))
    return np.resize(chosen, count)
