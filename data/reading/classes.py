"""A data set's classes, and which of them a label means."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from towers.data.reading.lists import whole_number
from towers.data.reading.masks import Colour
from towers.data.reading.problems import some
from towers.errors import UserError

DEFECT_CLASSES = ("good", "defect")


@dataclass(frozen=True)
class Classes:
    names: tuple[str, ...] = ()
    palette: tuple[Colour, ...] = ()
    file: str = ""  # Where the names come from.
    first_number: int = 0  # What that file calls the first class.
    notes: tuple[str, ...] = ()
    ignores: bool = False  # Whether that file says that 255 marks pixels to ignore.
    expected: tuple[str, ...] = ()  # A trained run's classes, whose indices the samples must get.

    def noting(self, note: str) -> Classes:
        return replace(self, notes=(*self.notes, note))

    def or_named_by(self, labels: Iterable[str]) -> Classes:
        """These classes or, if no file names any, the run's, or else the labels in sorted order."""
        labels = set(labels)
        if self.names:
            return self._noting_numbers(labels)
        if self.expected:
            return replace(self, names=self.expected)
        names = {_plain(label): label for label in sorted(labels, reverse=True)}
        order = sorted(names, key=lambda key: (isinstance(key, str), key))
        return replace(self, names=tuple(names[key] for key in order))

    def index(self, label: str) -> int:
        """The class that a label means, by name or else by its number in the class list."""
        if (found := self._by_name(label)) is not None:
            return found
        number = whole_number(label)
        if self.file and number is not None and 0 <= number - self.first_number < len(self.names):
            return number - self.first_number
        counted = f"count from {self.first_number}" if self.file else "need a labels.txt"
        hint = "" if number is None else f" Numbers that stand for names {counted}."
        raise UserError(
            f"unknown label {label!r}; the classes in {self.file or 'the training data'} are "
            f"{some(self.names, 10)}. Correct the label or add the class.{hint}"
        )

    def as_expected(self, used: Iterable[int]) -> tuple[Classes, np.ndarray]:
        """The run's classes, if any, and the index there of each of these that is `used`."""
        indices = np.arange(len(self.names))
        if self.expected in ((), self.names):
            return self, indices
        run = Classes(self.expected)
        found = {index: run._by_name(self.names[index]) for index in used}
        if unknown := [repr(self.names[index]) for index in found if found[index] is None]:
            raise UserError(
                f"The data has the class {some(unknown)}, but the run was trained on "
                f"{some(run.names, 10)}. Use those names, or remove the class's samples."
            )
        indices[list(found)] = [run.index(self.names[index]) for index in found]
        return replace(self, names=run.names, palette=()), indices

    def _noting_numbers(self, labels: set[str]) -> Classes:
        """Labels that count from 1 beside a list that counts from 0 would shift every name."""
        numbers = {whole_number(label) for label in labels if self._by_name(label) is None}
        if self.first_number or not self.file or not numbers or numbers & {None, 0}:
            return self
        return self.noting(
            f"No label is 0, but labels count from 0: 1 is read as the second class in "
            f"{self.file}. If yours count from 1, number its lines: `1 {self.names[0]}`."
        )

    def _by_name(self, label: str) -> int | None:
        return self._indices.get(label, self._indices.get(_plain(label)))

    @cached_property
    def _indices(self) -> dict[str | int, int]:
        return {key: i for spell in (_plain, str) for i, key in enumerate(map(spell, self.names))}


def _plain(label: str) -> str | int:
    number = whole_number(label)
    return unicodedata.normalize("NFKC", label).casefold() if number is None else number
