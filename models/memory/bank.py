"""Chooses the few patches that stand for all patches of the good pictures."""

from __future__ import annotations

import numpy as np

DEPTH = 256  # Of the whitened features.
LEAST_DISTANCE = 0.05  # Added to all, so that rounding between identical pictures is no evidence.
_SKETCH = 64  # Distances survive a random projection to this many numbers well enough to choose.
_NEIGHBOURS = 3
_BLOCK = 2048


def remember(patches: np.ndarray, owners: np.ndarray, count: int) -> dict[str, np.ndarray]:
    """Takes [patches, channels], and each one's part. Returns the memory's variables."""
    mean = patches.mean(axis=0, dtype=np.float64).astype(np.float32)
    basis = _whitening(patches - mean, float(np.mean(mean**2)))
    points = (patches - mean) @ basis
    chosen = k_center_greedy(points, min(count, len(points)))
    if len(np.unique(owners[chosen])) == 1 and len(
        others := np.flatnonzero(owners != owners[chosen[0]])
    ):
        chosen[-1] = others[0]  # Or that part would have nothing to be compared with.
    points, owners = points[chosen], owners[chosen]
    factors, repeated = (
        as_factors(points, _spacings(points, owners)),
        np.arange(count) % len(points),
    )
    return {
        "mean": mean,
        "basis": basis,
        "factors": factors[:, repeated],
        "owners": owners[repeated],
    }


def as_factors(points: np.ndarray, spacings: np.ndarray) -> np.ndarray:
    """Times [x, |x|², 1], they give |x - point|² / (its spacing * the median spacing).

    So a patch that lies apart from the others, such as a speck of dust, excuses more around it.
    """
    columns = np.column_stack([-2 * points, np.ones(len(points)), (points**2).sum(axis=1)])
    return np.asarray(columns.T / (spacings * np.median(spacings)))


def _whitening(centred: np.ndarray, square_of_mean: float) -> np.ndarray:
    """The main directions, each scaled to a deviation of about 1."""
    variances, directions = np.linalg.eigh((centred.T @ centred).astype(float) / len(centred))
    variances, directions = variances[::-1][:DEPTH].clip(0), directions[:, ::-1][:, :DEPTH]
    floor = 0.01 * variances.mean() + 1e-4 * square_of_mean + 1e-12
    return np.asarray(directions / np.sqrt(variances + floor), np.float32)


def _spacings(points: np.ndarray, owners: np.ndarray) -> np.ndarray:
    """Each point's mean distance to its nearest of other parts. Identical parts leave a floor."""
    norms, spacings = (points**2).sum(axis=1), []
    for start in range(0, len(points), _BLOCK):
        rows = slice(start, start + _BLOCK)
        squares = norms[rows, None] - 2 * points[rows] @ points.T + norms
        squares[owners[rows, None] == owners] = np.nan
        count = min(_NEIGHBOURS, len(points))
        nearest = np.sqrt(np.partition(squares, count - 1, axis=1)[:, :count].clip(0))
        spacings.append(np.nansum(nearest, 1) / np.maximum(np.isfinite(nearest).sum(1), 1))
    return np.asarray(np.maximum(np.concatenate(spacings), 0.1 * np.sqrt(points.shape[1])))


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
