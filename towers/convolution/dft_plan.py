"""The arithmetic of a tiled DFT convolution: its matrices, and which tiling is cheapest."""

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import dataclass

import numpy as np

Pair = tuple[int, int]

# Two ways to get the complex `input * conj(kernel)` from real matrix products. Each row is a mix
# of a real and an imaginary part. Gauss's way takes three products; the compact way takes four,
# as one 2x2 block product, but stores two numbers a frequency of the kernel and the output.
_GAUSS = {
    "input": [[1, 1], [1, 0], [0, 1]],
    "kernel": [[1, 0], [-1, -1], [1, -1]],
    "output": [[1, 1], [0, 1], [-1, 0]],
}
_COMPACT = {
    "input": [[1, 0], [0, 1], [0, 1], [-1, 0]],
    "kernel": [[1, 0], [0, 1]],
    "output": [[1, 0], [0, 1]],
}

LARGEST_DIRECT_KERNEL = 11  # oneDNN has no fast filter gradient for a larger one.
_LARGEST_BLOCK = 32
# Rows that lie a multiple of this many numbers apart compete for the same places in a CPU's cache.
_CONFLICTING_STRIDE = 1024
_CONFLICT_PENALTY = 1.2


@dataclass(frozen=True)
class Tiling:
    """A cover of the image with tiles that each yield a `block` of outputs."""

    kernel: Pair
    block: Pair
    compact: bool

    @property
    def window(self) -> Pair:
        """The inputs that a block reads. An even height makes every frequency a complex one."""
        height, width = (b + k - 1 for b, k in zip(self.block, self.kernel, strict=True))
        return height + height % 2, width

    @property
    def frequencies(self) -> int:
        return math.prod(self.window) // 2

    def counts(self, size: Pair) -> Pair:
        """How many tiles cover an image, down and across."""
        return math.ceil(size[0] / self.block[0]), math.ceil(size[1] / self.block[1])

    def matrices(self, role: str) -> tuple[np.ndarray, np.ndarray]:
        """What takes an "input", "kernel" or "output" tile to its spectrum: down, then across.

        The output's are scaled so that their transposes are the inverse transform.
        """
        (height, width), (rows, columns), mixes = self.window, *self._extent_and_mixes(role)
        # Frequencies shifted by a half come in conjugate pairs, so half of them are enough.
        down = _waves((np.arange(height // 2) + 0.5) / height, rows)
        if role == "output":
            down /= self.frequencies
        across = _waves(np.arange(width) / width, columns)
        across = np.hstack([across, 1j * across])  # It meets real parts, then imaginary ones.
        return _real_rows(down, np.eye(2)), _real_rows(across, np.array(mixes))

    def cost(self, size: Pair, channels: int, filters: int, move_cost: int) -> float:
        """An estimate in multiply-adds for one image. Each gradient costs about the same again.

        Moving a number to or from memory takes as long as `move_cost` multiply-adds.
        """
        tiles, height = math.prod(self.counts(size)), self.window[0]
        total: float = (4 if self.compact else 3) * self.frequencies * tiles * channels * filters
        copies = {"input": tiles * channels, "kernel": channels * filters}
        for role, count in (copies | {"output": tiles * filters}).items():
            (rows, columns), mixes = self._extent_and_mixes(role)
            halfway, spectrum = height * columns, len(mixes) * self.frequencies
            moved = 2 * (rows * columns + halfway + spectrum)
            if self.compact and role == "input":
                moved += 2 * spectrum
            work = count * (halfway * rows + spectrum * 2 * columns + moved * move_cost)
            total += work * (1 if count % _CONFLICTING_STRIDE else _CONFLICT_PENALTY)
        return total

    def _extent_and_mixes(self, role: str) -> tuple[Pair, list[list[int]]]:
        extents = {"input": self.window, "kernel": self.kernel, "output": self.block}
        return extents[role], (_COMPACT if self.compact else _GAUSS)[role]


@functools.cache
def choose_tiling(
    size: Pair, kernel: Pair, channels: int, filters: int, move_cost: int
) -> Tiling | None:
    """The cheapest tiling for outputs of `size`, or None where a direct convolution is cheaper."""
    heights, widths = (
        # The smallest block for each number of tiles.
        sorted({-(-side // count) for count in range(-(-side // _LARGEST_BLOCK), side + 1)})
        for side in size
    )
    costs = {
        tiling: tiling.cost(size, channels, filters, move_cost)
        for block, compact in itertools.product(itertools.product(heights, widths), (False, True))
        for tiling in [Tiling(kernel, block, compact)]
    }
    best = min(costs, key=costs.__getitem__)
    direct = math.prod((*size, *kernel, channels, filters))
    return best if max(kernel) > LARGEST_DIRECT_KERNEL or costs[best] < direct else None


def _waves(frequencies: np.ndarray, length: int) -> np.ndarray:
    return np.exp(-2j * np.pi * np.outer(frequencies, np.arange(length)))


def _real_rows(waves: np.ndarray, mixes: np.ndarray) -> np.ndarray:
    """Turn each complex row into the given mixes of its real and imaginary part."""
    return (mixes @ np.stack([waves.real, waves.imag], axis=1)).reshape(-1, waves.shape[1])
