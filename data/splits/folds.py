"""Reads a folds file: which group is tested in which fold."""

from __future__ import annotations

import os
from collections.abc import Sequence

from towers.data.io import storage
from towers.data.io.lists import read_table, whole_number
from towers.data.io.options import Reading
from towers.data.io.problems import Problems
from towers.data.io.text import decode_text
from towers.errors import UserError
from towers.internals.console import log

_HEADINGS = {
    "group": ("group", "part", "groupid", "partid", "image", "name", "id"),
    "fold": ("testfold", "fold", "kfold"),
}


def read_folds(path: str | os.PathLike[str], reading: Reading | None = None) -> dict[str, int]:
    """Each group's fold, from rows of `group,fold`."""
    path, reading = os.path.expanduser(path), reading or Reading()
    if not storage.exists(path) or storage.is_folder(path):
        raise UserError(f"There is no folds file at {path}. Give a CSV with rows of group,fold.")
    with storage.open_file(path) as file:
        text, remark = decode_text(file.read(), path, reading.encoding)
    if remark:
        log.info(remark)
    table = read_table(text, path, _HEADINGS, _is_data)
    problems = Problems("The folds file")
    folds: dict[str, int] = {}
    for row in table.rows:
        cells = [cell for cell in row.cells if cell]
        if len(table.columns) == 2:
            cells = list(table.named(row).values())
        elif table.columns.get("fold") == 0:
            cells.reverse()
        fold = whole_number(cells[1]) if len(cells) == 2 else None
        if fold is None or fold < 0:
            problems.add(row.where, f"expected a group and a fold number, not {list(row.cells)}.")
        elif folds.setdefault(group := cells[0].replace("\\", "/"), fold) != fold:
            problems.add(row.where, f"{group} is in fold {folds[group]} already. Keep one line.")
    problems.raise_if_any()
    if not folds:
        raise UserError(f"{path} lists no folds. Give it rows of group,fold, such as part01,0.")
    return folds


def _is_data(cells: Sequence[str]) -> bool:
    filled = [cell for cell in cells if cell]
    return len(filled) > 1 and any(whole_number(cell) is not None for cell in filled)
