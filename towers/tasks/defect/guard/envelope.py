"""The range of light and the least detail that each cell of a view has in the training pictures.

A fault of a part of the frame, such as dirt on the lens, takes cells outside that envelope. A
defect adds detail, so detail has no upper limit.
"""

from __future__ import annotations

from types import ModuleType
from typing import TypeVar

import numpy as np
import tensorflow as tf

from towers.tasks.defect.guard.measures import VIEW_SIZE

Views = TypeVar("Views", np.ndarray, tf.Tensor)

_CELLS = VIEW_SIZE // 2
_LIGHT, _DETAIL = 0.08, 0.3  # The least room, in logarithms.
_MOST_LIGHT, _MOST_DETAIL = 0.2, 1.0  # What one cell adds, so that a defect adds little.
_WHITE = -0.05  # The logarithm of a light from which a cell may be clipped.
_STRAYS = 0.01


def learn(
    views: np.ndarray, brightness: np.ndarray, parts: np.ndarray
) -> tuple[list[list[float]], dict[str, np.ndarray]]:
    """The envelope, and each picture's excesses over that of the other half of the parts."""
    is_odd = np.unique(parts, return_inverse=True)[1] % 2 == 1
    halves = [_beyond(views[h], brightness[h], _around(views[~h]), np) for h in (is_odd, ~is_odd)]
    found = {name: np.concatenate([h[name].mean(axis=1) for h in halves]) for name in halves[0]}
    return _around(views).astype(float).round(3).tolist(), found


def excesses(views: tf.Tensor, brightness: tf.Tensor, envelope: np.ndarray) -> dict[str, tf.Tensor]:
    cells = _beyond(views, brightness, envelope, tf)
    return {name: tf.reduce_mean(each, 1) for name, each in cells.items()}


def is_sound(envelope: list[list[float]]) -> bool:
    return [*map(len, envelope)] == [_CELLS] * 3 and bool(np.isfinite(envelope).all())


def _around(views: np.ndarray) -> np.ndarray:
    """The rows are the darkest and the brightest light, and the least detail."""
    low, high = np.quantile(views, [_STRAYS, 1 - _STRAYS], axis=0)
    room = np.repeat([_LIGHT, _DETAIL], _CELLS) * (1 + 4 / len(views))
    room += (high - low) * 2 / len(views)
    return np.stack([(low - room)[:_CELLS], (high + room)[:_CELLS], (low - room)[_CELLS:]])


def _beyond(
    views: Views, brightness: Views, envelope: np.ndarray, ops: ModuleType
) -> dict[str, Views]:
    """How far each cell lies outside. `ops` is NumPy or TensorFlow."""
    light, detail = views[:, :_CELLS], views[:, _CELLS:]
    shade = ops.maximum(envelope[0] - light, light - envelope[1])
    # A long exposure whitens the brightest cells. That is for the limits on exposure to judge.
    is_exposed = (light + brightness[:, None] > _WHITE) & (shade <= 0)
    lacking = ops.where(is_exposed, 0.0, envelope[2] - detail)
    return {
        "hidden": ops.minimum(ops.maximum(lacking, 0), _MOST_DETAIL),
        "shaded": ops.minimum(ops.maximum(shade, 0), _MOST_LIGHT),
    }
