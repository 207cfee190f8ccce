"""Joins samples into the sets that must stay together."""

from __future__ import annotations

from collections.abc import Hashable, Iterable


class Links:
    """Among the numbers below `count`. Each set is known by its lowest."""

    def __init__(self, count: int) -> None:
        self._lower = list(range(count))

    def first(self, index: int) -> int:
        lower = self._lower
        while lower[index] != index:
            lower[index] = lower[lower[index]]
            index = lower[index]
        return index

    def join(self, one: int, other: int) -> None:
        if one != other:
            low, high = sorted((self.first(one), self.first(other)))
            self._lower[high] = low

    def join_equal(self, keys: Iterable[Hashable]) -> None:
        """Takes a key for each number. An empty one joins nothing."""
        first_with: dict[Hashable, int] = {}
        for index, key in enumerate(keys):
            if key:
                self.join(index, first_with.setdefault(key, index))

    def are_joined(self, one: int, other: int) -> bool:
        return self.first(one) == self.first(other)
