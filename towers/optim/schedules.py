"""A schedule gives the share of the peak rate at a step, counted from 0, of a stage's `length`."""

import math
from collections.abc import Callable

Schedule = Callable[[int, int], float]


def cosine(warmup: float) -> Schedule:
    """Falls once the warm-up is over. It ends at 1%, so that an extended stage still learns."""

    def share(step: int, length: int) -> float:
        start = int(warmup * length)
        done = (step - start) / max(length - 1 - start, 1)
        return 0.01 + 0.99 * (1 + math.cos(math.pi * done)) / 2

    return share


def tenfold_drops(step: int, length: int) -> float:
    return 0.1 ** ((step >= length / 2) + (step >= length * 3 / 4))
