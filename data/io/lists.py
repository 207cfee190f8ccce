"""The one reader of lists and CSVs, as editors, spreadsheets and scripts save them."""

from __future__ import annotations

import csv
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from towers.data.io.images import IMAGE_SUFFIXES
from towers.errors import UserError

_MOST_TITLES = 100
_DELIMITERS = "\t;,|"
_SUFFIX = "(?:{})".format("|".join(map(re.escape, IMAGE_SUFFIXES)))
_AFTER_PATH = re.compile(rf"""{_SUFFIX}["']? *([{_DELIMITERS}]| (?=\S))""", re.IGNORECASE)
# Between spaces, a cell is quoted text, or all up to an image's suffix, or one word.
_SPACED_CELL = re.compile(rf""""[^"]*"|'[^']*'(?!\S)|\S.*?{_SUFFIX}(?!\S)|\S+""", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Row:
    file: str
    line: int
    cells: tuple[str, ...]

    @property
    def where(self) -> str:
        return f"{self.file}, line {self.line}"


@dataclass(frozen=True)
class Table:
    """The rows below any title and header. `columns` is empty when there is no known header."""

    rows: list[Row]
    columns: dict[str, int]
    header: tuple[str, ...] = ()

    def named(self, row: Row) -> dict[str, str]:
        """A row's filled cells by column."""
        cells = dict(enumerate(row.cells))
        return {name: cells[at] for name, at in self.columns.items() if cells.get(at)}


def read_table(
    text: str,
    file: str,
    headings: Mapping[str, Collection[str]],
    is_data: Callable[[Sequence[str]], bool],
) -> Table:
    """Splits a list into its header and rows.

    `headings` gives patterns for each column's heading, best first. Rows above the first that
    `is_data` accepts are titles or the header. All below are returned, for the caller to check.
    """
    return table_of(read_rows(text, file), headings, is_data, is_spaced=_delimiter(text) == " ")


def table_of(
    rows: list[Row],
    headings: Mapping[str, Collection[str]],
    is_data: Callable[[Sequence[str]], bool],
    is_spaced: bool = False,
) -> Table:
    start = next((i for i, row in enumerate(rows) if is_data(row.cells)), len(rows))
    headers = [
        (_columns(row, headings), i) for i, row in enumerate(rows[: min(start, _MOST_TITLES)])
    ]
    columns, at = max(headers, key=lambda header: (len(header[0]), header[1]), default=({}, 0))
    if not columns:
        # Between spaces, a title's words could pass for headings.
        is_headed = 0 < start < len(rows) and len(rows[start - 1].cells) == len(rows[start].cells)
        header = rows[start - 1].cells if is_headed and not is_spaced else ()
        return Table(rows[start:], {}, header)
    header = rows[at].cells
    at = next(i for i, row in enumerate(rows) if row.cells == header)  # Joined lists repeat it.
    return Table([row for row in rows[at + 1 :] if row.cells != header], columns, header)


def _columns(row: Row, headings: Mapping[str, Collection[str]]) -> dict[str, int]:
    cells = [keyword(cell) for cell in row.cells]
    found = {
        name: [at for one in known for at, cell in enumerate(cells) if re.fullmatch(one, cell)]
        for name, known in headings.items()
    }
    return {name: places[0] for name, places in found.items() if places}


def keyword(text: str) -> str:
    """Text without case, spaces or punctuation, for comparing with known words."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", text).casefold())


def whole_number(text: str) -> int | None:
    """The value of "3", or of "3.0", "3,00" or "3.00E+00" as a spreadsheet formats it."""
    if re.fullmatch(r"\d(\.\d+)?[eE]\+0?\d", text) and float(text).is_integer():
        return int(float(text))
    match = re.fullmatch(r"([+-]?\d{1,18})(?:[.,]0{1,2})?", text)
    return int(match[1]) if match else None


def read_rows(text: str, file: str) -> list[Row]:
    """The rows that hold anything, with trimmed cells and without empty cells at their end."""
    if declared := re.match(r"sep=(.)\n", text):  # Excel's hint.
        delimiter, text = declared[1], text[declared.end() - 1 :]
    else:
        delimiter = _delimiter(text)
    rows = []
    for line, cells in _split(text, delimiter, file):
        cells = [unquote(cell) for cell in cells]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            rows.append(Row(file, line, tuple(cells)))
    return rows


def _split(text: str, delimiter: str, file: str) -> list[tuple[int, list[str]]]:
    if delimiter == " ":
        return [(i, _SPACED_CELL.findall(line)) for i, line in enumerate(text.split("\n"), 1)]
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    rows, line = [], 1
    try:
        for cells in reader:
            # An open quote would swallow the rows below it, and they would go unnoticed.
            if any("\n" in cell and _AFTER_PATH.search(cell.partition("\n")[2]) for cell in cells):
                raise csv.Error("a quote is not closed")
            rows.append((line, cells))
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{file}, line {line}: {error}. Check that line's quotes.") from error
    return rows


def _delimiter(text: str) -> str:
    """What follows the paths, which may hold commas themselves; else what most lines have."""
    lines = [line.strip(" ") for line in text[:100_000].split("\n") if line.strip()]
    after_paths = Counter(match[1] for line in lines if (match := _AFTER_PATH.search(line)))
    if after_paths:
        return after_paths.most_common(1)[0][0]
    bare = [re.sub(r'"[^"]*"', "", line) for line in lines]
    counts = {mark: sum(mark in line for line in bare) for mark in _DELIMITERS}
    best = max(counts, key=counts.__getitem__)
    return best if 2 * counts[best] >= len(lines) else " "


def unquote(cell: str) -> str:
    cell = cell.strip()
    if len(cell) > 1 and cell[0] == cell[-1] and cell[0] in "\"'":
        return cell[1:-1].replace('""', '"').strip()
    return cell
