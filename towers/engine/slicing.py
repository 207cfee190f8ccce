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


def devices_of_towers(devices: int, hosts: int, host: int, shards: int | None) -> dict[int, int]:
    """For each tower of a host, by its number among all hosts' towers: its device on that host.

    A device has one tower. With `shards` there are that many towers, and neighbours share one.
    """
    counts = split_evenly(shards or devices * hosts, devices * hosts)
    places = np.repeat(np.arange(devices * hosts), counts).tolist()
    return {
        tower: place % devices for tower, place in enumerate(places) if place // devices == host
    }


@dataclass(frozen=True)
class Slicing:
    """Every pass has the same shape, so one graph serves them all; padding fills the gaps.

    No tower is ever empty, since kernels crash or give NaN on empty batches.
    """

    batch_size: int
    devices: int = 1  # On each host.
    passes: int = 1
    hosts: int = 1
    host: int = 0
    shards: int | None = None

    def __post_init__(self) -> None:
        if self.passes > self.batch_size:
            raise UserError(
                f"--accumulate {self.passes} cuts a batch of {self.batch_size} into empty passes. "
                f"Use at most {self.batch_size}, or a larger --batch_size."
            )

    @property
    def all_towers(self) -> int:
        return self.shards or self.hosts * self.devices

    @property
    def pass_size(self) -> int:
        return max(-(-self.batch_size // self.passes), self.all_towers)

    @property
    def padded(self) -> bool:
        return self.pass_size * self.passes > self.batch_size

    @property
    def tower_sizes(self) -> list[int]:
        """The rows that each of this host's towers gets in one pass."""
        sizes = self._all_tower_sizes()
        return [sizes[tower] for tower in self._own_towers()]

    def positions(self) -> np.ndarray:
        """For each row that this host holds, pass after pass, its place in the global batch."""
        counts = np.array(split_evenly(self.batch_size, self.passes))[:, None]
        starts = np.cumsum(counts)[:, None] - counts
        first = sum(self._all_tower_sizes()[: self._own_towers()[0]])
        rows = first + np.arange(sum(self.tower_sizes))
        return np.where(rows < counts, starts + rows, PADDING).ravel()

    def seats(self) -> np.ndarray:
        """For each row that this host holds, a number for how it is rounded, as far as we vouch.

        Shards promise every bit, and a kernel may go by a shard's size and the row's place in it.
        """
        if not self.shards:
            return np.zeros(sum(self.tower_sizes) * self.passes, np.int64)
        return np.concatenate([size**2 + np.arange(size) for size in self.tower_sizes])

    def arrange(self, batch: Batch) -> dict[str, np.ndarray]:
        """This host's rows of a whole global batch, with "real" marking those not padded."""
        positions = self.positions()
        rows = {name: values[np.maximum(positions, 0)] for name, values in batch.items()}
        return {**rows, "real": (positions != PADDING).astype(np.float32)}

    def _own_towers(self) -> list[int]:
        return list(devices_of_towers(self.devices, self.hosts, self.host, self.shards))

    def _all_tower_sizes(self) -> list[int]:
        return split_evenly(self.pass_size, self.all_towers)
