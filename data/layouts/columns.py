"""What the columns of a list of images hold, and what may be wrong with their cells."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from towers.data.io.images import is_image
from towers.data.io.lists import Row, Table, keyword
from towers.data.io.problems import some
from towers.data.layouts.folders import flag_of, split_named, verdict_in, verdict_named

Cells = dict[str, str]
Headings = Mapping[str, Sequence[str]]

PLAIN_HEADINGS = {
    "image": (
        *("image", "imagepath", "imagefile", "path", "filepath", "filename", "file", "img"),
        *("imgpath", "imagename", "imageid", "images"),
    ),
    "mask": (
        "mask",
        "maskpath",
        "maskfile",
        "maskfilename",
        "masks",
        "annotation",
        "groundtruth",
        "gt",
    ),
    "label": (
        *("label", "labels", "class", "classname", "category", "target", "classid"),
        *("defect", "defective", "isdefect", "isdefective"),
    ),
    "group": ("group", "groupid", "part", "partid"),
    "split": ("split", "subset", "set", "partition"),
}
ID_HEADINGS = ("id", "idcode", "imgid", "name")
# Such a file, or one in such a folder, holds no labels.
RESULTS = re.compile(r"(prediction|submission)[^/]*$|(^|/)predictions?/", re.IGNORECASE)

_QUESTION = "(is|has|was|qc|qa|quality|part|test|inspection)?({})(part|flag|qc|yn)?"
_GOOD = _QUESTION.format(
    "ok|okay|good|pass(e[ds])?|normal|clean|accept(ed)?|approved|conform(ing)?|inspec|defectfree"
    "|nodefect|io|gut"
)
_BAD = _QUESTION.format(
    "nok|notok|ng|nio|bad|fail(ed)?|reject(ed)?|scrap|defect(s|ive)?|anomal(y|ous)|abnormal|faulty"
    "|damaged"
)
_PLAIN_LABELS = ("y", "ytrue", "labelid", "targets", "classes")  # A 1 is defective, as in "label".
_NOTHING = ("", "none", "null", "nan", "na")  # How scripts and spreadsheets write an empty cell.
# A spreadsheet's errors, in any language, and the same of scripts.
_NO_VALUE = re.compile(
    r"#[^\s#]*[!?]|#N[/.]?[A-Z]{1,2}|#\w/\w|#+|Err:\d+|<?N/?A>?|(?i:n/a|nan|null)|[-?]+"
)
HEADINGS = PLAIN_HEADINGS | {
    "label": (*PLAIN_HEADINGS["label"], _BAD),
    "good": (_GOOD,),
    "kind": ("kind", "defect(kind|type|class|name)"),
    "serial": ("(part|unit|product)?(serial(no|nr|num|number|id)?|sn)", "seriennummer"),
}


def verdict_headed(heading: str) -> int | None:
    """The verdict that a yes gives under this heading, if the heading tells."""
    word = keyword(heading)
    if re.fullmatch(_GOOD, word):
        return 0
    return 1 if re.fullmatch(_BAD, word) else verdict_named(word)


def has_no_value(cell: str) -> bool:
    return bool(_NO_VALUE.fullmatch(cell))


def cells_of(table: Table, row: Row) -> Cells:
    """A row's cells by column: as the header says, or else by what they look like."""
    cells = table.named(row)
    if "image" not in table.columns or len(table.columns) == 1:
        cells |= _recognise(row.cells, taken=cells)
    if is_image(cells.get("label", "")):  # Segmentation lists often head their masks "label".
        cells.setdefault("mask", cells.pop("label"))
    blank = [
        key
        for key in ("mask", "group", "kind", "serial")
        if keyword(cells.get(key, "")) in _NOTHING
    ]
    cells = {key: cell for key, cell in cells.items() if key not in blank}
    if "good" in cells:  # Here a yes means the opposite of what it means in a label.
        flag = flag_of(cells["good"])
        verdict = verdict_named(cells["good"]) if flag is None else 1 - flag
        cells["good"] = cells["good"] if verdict is None else ("good", "defect")[verdict]
    # Failing a label, a verdict stands for it, or the kind of defect does.
    if "label" not in table.columns and "good" in cells:
        cells["label"] = cells["good"]
    elif "kind" in table.columns and not table.columns.keys() & {"label", "good"}:
        cells |= {"class": cell} if (cell := table.named(row).get("kind")) else {}
    return cells


def _recognise(cells: Sequence[str], taken: Cells) -> Cells:
    found = dict(zip(("image", "mask"), filter(is_image, cells), strict=False))
    rest = [cell for cell in cells if cell and cell not in (*found.values(), *taken.values())]
    splits = [cell for cell in rest if split_named(cell)]
    if splits and (len(rest) > 1 or "mask" in found):  # Alone, "train" is a class.
        found["split"] = splits[-1]
        rest.remove(splits[-1])
    if len(rest) == 1:
        found["label"] = rest[0]
    elif rest:
        found["unclear"] = rest[0]
    return found | taken


def gaps(rows: Sequence[tuple[Row, Cells]], has_split: bool) -> list[tuple[str, str]]:
    """Blank cells among filled ones, as merged cells leave them. Each with where it is."""
    found = []
    for column in ("group",) if has_split else ("group", "split"):
        blank = [row for row, cells in rows if column not in cells and "image" in cells]
        if blank and any(column in cells for _, cells in rows):
            lines = some((row.line for row in blank), 10)
            what = (
                f"the {column} is blank, though other lines have one. Merged cells are saved like "
                f"that. Fill in the {column} on every line."
            )
            found.append((f"{blank[0].file}, line {lines}", what))
    return found


def doubts(table: Table, rows: Sequence[tuple[Row, Cells]]) -> list[tuple[str, str]]:
    """Verdicts that could be read upside down, or that another column denies."""
    if not table.columns.keys() & {"label", "good"}:
        return _unexplained_flags(table, rows)
    used = table.header[table.columns.get("good", table.columns.get("label", 0))]
    found = []
    for at, heading in enumerate(table.header):
        if at in table.columns.values() or (yes := verdict_headed(heading)) is None:
            continue
        denied = []
        for row, cells in rows:
            cell = "".join(row.cells[at : at + 1])
            flag = flag_of(cell)
            other = verdict_named(cell) if flag is None else int(flag == yes)
            if {other, verdict_in(cells.get("good", cells.get("label", "")))} == {0, 1}:
                denied.append(row)
        if denied:
            what = (
                f"the columns {used!r} and {heading!r} give different verdicts. Remove the one "
                "that does not count, or head it remark."
            )
            found.append((f"{denied[0].file}, line {some(row.line for row in denied)}", what))
    return found


def _unexplained_flags(table: Table, rows: Sequence[tuple[Row, Cells]]) -> list[tuple[str, str]]:
    for row, cells in rows:
        if flag_of(label := cells.get("label", "")) is None:
            continue
        heading = dict(zip(row.cells, table.header, strict=False)).get(label, "")
        if heading and keyword(heading) not in _PLAIN_LABELS:
            what = (
                f"the heading {heading!r} does not say whether {label} means good or defective. "
                "Head the column is_ok if 1, true and yes mean good, or else is_defective."
            )
            return [(row.file, what)]
    return []


def remarks(table: Table, rows: Sequence[tuple[Row, Cells]], kind: str) -> list[str]:
    """What was assumed of columns whose headings are not known, and which were passed over."""
    if not rows:
        return []
    (row, cells), notes = rows[0], []
    is_named = table.columns.keys() & {"label", "good"}
    if kind == "defect" and not is_named and flag_of(cells.get("label", "")) is not None:
        notes.append(
            f"No heading in {row.file} says what its labels mean, so 1, true and yes are read as "
            "defective. If they mean good, head that column is_ok."
        )
    unused = [
        repr(heading)
        for at, heading in enumerate(table.header)
        if heading and at not in table.columns.values()
        if not all("".join(one.cells[at : at + 1]) in read.values() for one, read in rows)
    ]
    if unused:
        advice = " To keep rows that share a value in one split, head its column group."
        grouped = "group" in table.columns
        notes.append(
            f"Columns of {row.file} that are not used: {some(unused)}.{advice * (not grouped)}"
        )
    return notes
