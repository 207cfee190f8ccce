"""How a global batch is cut: first into passes, then over every host's towers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from towers.errors import UserError

PADDING = -1

Batch = Mapping[str, np.ndarray]


def split_evenly(total: int, parts: int) -> list[int]:
    """Sizes that add up to `total` and differ by at most one, the larger first."""
    return [total // parts + (part < total % parts) for part in range(parts)]


@dataclass(frozen=True)
class Slicing:
    """Every pass has the same shape, so one graph serves them all; padding fills the gaps.

    No tower is ever empty, since kernels crash or give NaN on empty batches.
    """

    batch_size: int
    towers: int = 1  # On each host.
    passes: int = 1
    hosts: int = 1
    host: int = 0

    def __post_init__(self) -> None:
        if self.passes > self.batch_size:
            raise UserError(
                f"--accumulate {self.passes} cuts a batch of {self.batch_size} into empty passes. "
                f"Use at most {self.batch_size}, or a larger --batch_size."
            )

    @property
    def pass_size(self) -> int:
        return max(-(-self.batch_size // self.passes), self.hosts * self.towers)

    @property
    def padded(self) -> bool:
        return self.pass_size * self.passes > self.batch_size

    @property
    def tower_sizes(self) -> list[int]:
        """The rows that each of this host's towers gets in one pass."""
        return self._all_tower_sizes()[self.host * self.towers :][: self.towers]

    def positions(self) -> np.ndarray:
        """For each row that this host holds, pass after pass, its place in the global batch."""
        counts = np.array(split_evenly(self.batch_size, self.passes))[:, None]
        starts = np.cumsum(counts)[:, None] - counts
        first = sum(self._all_tower_sizes()[: self.host * self.towers])
        rows = first + np.arange(sum(self.tower_sizes))
        return np.where(rows < counts, starts + rows, PADDING).ravel()

    def arrange(self, batch: Batch) -> dict[str, np.ndarray]:
        """This host's rows of a whole global batch, with "real" marking those not padded."""
        positions = self.positions()
        rows = {name: values[np.maximum(positions, 0)] for name, values in batch.items()}
        return {**rows, "real": (positions != PADDING).astype(np.float32)}

    def _all_tower_sizes(self) -> list[int]:
        return split_evenly(self.pass_size, self.hosts * self.towers)
