"""The yardstick: a large float32 matrix product, which is the most that a CPU can do."""

from __future__ import annotations

import functools
from collections.abc import Callable

from timing import Counted

_SIDE = 2048


def make_product() -> Callable[[], object]:
    import numpy as np  # Only now, since it sizes its thread pool by the cores that it may use.

    matrix = np.random.default_rng(0).random((_SIDE, _SIDE), np.float32)
    product = functools.partial(np.matmul, matrix, matrix, out=np.empty_like(matrix))
    return Counted(product, gigaflop=2 * _SIDE**3 / 1e9)
