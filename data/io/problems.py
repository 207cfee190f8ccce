"""Gathers what is wrong with a data set, so that one run reports all of it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from towers.data.io.storage import Unreachable
from towers.errors import UserError

_MOST_LINES = 12


class BadFile(UserError):
    """A file that is missing or cannot be read, and that --skip_bad may leave out."""


class Problems:
    def __init__(self, subject: str, skip_bad: bool = False) -> None:
        self._subject, self._skip_bad = subject, skip_bad
        self._lines: list[str] = []
        self._bad_files = 0
        self.skipped: list[str] = []

    def record(self, where: str, error: UserError) -> None:
        if isinstance(error, Unreachable):  # No fault of the data. Each file would wait in turn.
            raise error
        if isinstance(error, BadFile) and self._skip_bad:
            self.skipped.append(f"{where}: {error}" if where else str(error))
        else:
            self._bad_files += isinstance(error, BadFile)
            self.add(where, str(error))

    def add(self, where: str, what: str) -> None:
        self._lines.append(f"{where}: {what}" if where else what)

    @contextmanager
    def at(self, where: str) -> Iterator[None]:
        """Records a UserError from the block, and goes on after the block."""
        try:
            yield
        except UserError as error:
            self.record(where, error)

    def notes(self) -> list[str]:
        heading = f"--skip_bad leaves out {len(self.skipped)}:"
        return ["\n    ".join([heading, *self.skipped])] if self.skipped else []

    def raise_if_any(self, way_on: str | None = None) -> None:
        if self._lines:
            lines = [*self._lines, *self.skipped]
            count = f"{len(lines)} problem{'s' * (len(lines) > 1)}"
            text = "\n  ".join([f"{self._subject} has {count}:", *few(lines)])
            skipping = "To go on without the files that are missing or unreadable, add --skip_bad."
            if way_on is None:
                way_on = skipping if self._bad_files else ""
            raise UserError(f"{text}\n{way_on}".rstrip())


def few(lines: Sequence[str]) -> list[str]:
    """The first lines of each cause, which is told by the remedy that ends them."""
    if len(lines) <= _MOST_LINES:
        return list(lines)
    by_cause = defaultdict(list)
    for line in lines:
        by_cause[line.rpartition(". ")[2][:20]].append(line)
    each, shown = max(1, _MOST_LINES // len(by_cause) // 2), list[str]()
    for alike in list(by_cause.values())[:_MOST_LINES]:
        shown += alike[:each]
    return [*shown, f"... and {len(lines) - len(shown)} more of these kinds."]


@contextmanager
def naming(where: str) -> Iterator[None]:
    """Puts a file's name before a UserError from code that saw only its bytes."""
    try:
        yield
    except UserError as error:
        raise type(error)(f"{where}: {error}") from error


def some(items: Iterable[object], limit: int = 5) -> str:
    """The first few items, for a message."""
    names = [str(item) for item in items]
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more
