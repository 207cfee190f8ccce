"""A data set's classes, and which of them a label means."""

from __future__ import annotations

import unicodedata
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from towers.data.io.lists import keyword, whole_number
from towers.data.io.masks import Colour
from towers.data.io.problems import some
from towers.errors import UserError

DEFECT_CLASSES = ("good", "defect")

_BACKGROUNDS = (
    "background",
    "bg",
    "void",
    "unlabeled",
    "unlabelled",
    "none",
    "good",
    "ok",
)


def is_background(name: str) -> bool:
    return keyword(name) in _BACKGROUNDS


@dataclass(frozen=True)
class Classes:
    names: tuple[str, ...] = ()
    palette: tuple[Colour, ...] = ()
    file: str = ""  # Where the names come from.
    sources: tuple[str, ...] = ()  # The class lists that were read.
    first_number: int = 0  # What that file calls the first class.
    notes: tuple[str, ...] = ()
    ignores: bool = False  # Whether that file says that 255 marks pixels to ignore.
    expected: tuple[str, ...] = ()  # A trained run's classes, whose indices the samples must get.
    is_plain: bool = False  # Whether that file has only names, so that a title would pass for one.
    drawn: Mapping[str, int] = field(default_factory=dict)  # The index of each shape's name.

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

    def used_by(self, labels: Iterable[str]) -> tuple[set[int], bool]:
        """The classes that the labels mean, and whether any is meant by its number."""
        used, by_number = set(), False
        for label in labels:
            with suppress(UserError):
                used.add(self.index(label))
                by_number |= self._by_name(label) is None
        return used, by_number

    def refuse_title(self, used: Collection[int], by_number: bool) -> None:
        """A title above a plain list would be class 0, and shift every class below it."""
        if not (self.is_plain and used) or len(self.names) < 3 or self.names == self.expected:
            return
        first, second, *rest = self.names
        stands_out = " " in first and not any(" " in name for name in (second, *rest))
        spare = len(self.names) - 1 - max(used)
        is_doubtful = (spare == 1 or (spare and stands_out)) if by_number else stands_out
        if is_doubtful and (by_number or 0 not in used) and not is_background(first):
            unused = self.names[-1] if by_number else first
            raise UserError(
                f"{self.file}: its first line, {first!r}, could be a title or a class, and no "
                f"sample is of the class {unused!r}. Remove the title; or, if it is a class, "
                f"number the lines: `0 {first}`, `1 {second}` and so on."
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
