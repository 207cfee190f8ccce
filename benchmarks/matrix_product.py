"""The yardstick: a large float32 matrix product, which is the most that a CPU can do."""

from __future__ import annotations

import functools
from collections.abc import Callable

from timing import Counted

_SIDE = 2048
_GIGAFLOP = 2 * _SIDE**3 / 1e9


def in_numpy() -> Callable[[], object]:
    import numpy as np  # Only now, since it sizes its thread pool by the cores that it may use.

    matrix = np.random.default_rng(0).random((_SIDE, _SIDE), np.float32)
    return Counted(
        functools.partial(np.matmul, matrix, matrix, out=np.empty_like(matrix)), _GIGAFLOP
    )


def in_tensorflow() -> Callable[[], object]:
    import tensorflow as tf

    matrix = tf.random.uniform((_SIDE, _SIDE))
    return Counted(functools.partial(tf.matmul, matrix, matrix), _GIGAFLOP)
