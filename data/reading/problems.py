"""Gathers what is wrong with a data set, so that one run reports all of it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from towers.errors import UserError


class Problems:
    def __init__(self, subject: str) -> None:
        self._subject = subject
        self._lines: list[str] = []

    def add(self, where: str, what: str) -> None:
        self._lines.append(f"{where}: {what}" if where else what)

    @contextmanager
    def at(self, where: str) -> Iterator[None]:
        """Records a UserError from the block, and goes on after the block."""
        try:
            yield
        except UserError as error:
            self.add(where, str(error))

    def raise_if_any(self) -> None:
        if self._lines:
            count = f"{len(self._lines)} problem{'s' * (len(self._lines) > 1)}"
            raise UserError("\n  ".join([f"{self._subject} has {count}:", *self._lines]))


@contextmanager
def naming(where: str) -> Iterator[None]:
    """Puts a file's name before a UserError from code that saw only its bytes."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{where}: {error}") from error


def some(items: Iterable[object], limit: int = 5) -> str:
    """The first few items, for a message."""
    names = [str(item) for item in items]
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more
