"""Reads class names and colours from labels.txt, classes.txt, class_dictionary.csv, palette.txt.

None of these has a specification. A line holds any of a number, a name and a colour.
"""

from __future__ import annotations

import posixpath
import re
from dataclasses import dataclass, replace
from itertools import dropwhile

import numpy as np

from towers.data.io.files import Files
from towers.data.io.images import is_image
from towers.data.io.lists import keyword, read_table, unquote, whole_number
from towers.data.io.masks import SHADE_GAP, Colour
from towers.data.scan.classes import Classes
from towers.data.source import IGNORE_INDEX
from towers.errors import UserError

_NAME_FILES = ("labels.txt", "classes.txt", "class_names.txt")
_DICTIONARY_FILES = ("class_dictionary.csv", "class_dict.csv")
_HEADINGS = {
    "number": ("index", "id", "classid", "classindex", "labelid", "value", "idx"),
    "name": ("name", "classname", "labelname", "class", "label", "names", "classes", "labels"),
    "r": ("r", "red", "colorr", "colourr"),
    "g": ("g", "green", "colorg", "colourg"),
    "b": ("b", "blue", "colorb", "colourb"),
    "colour": ("color", "colour", "rgb", "hex", "colorrgb", "rgbcolor", "palette"),
}
_GAP = r"""[\s,;|"]+"""
_BYTE = r"(\d{1,3})(?:\.0+)?"
_COLOUR = re.compile(
    rf"#([0-9a-f]{{6}})(?:ff)?\b|(?:(?:rgb)?[(\[]\s*|(?<![\w.]))"
    rf"{_BYTE}{_GAP}{_BYTE}{_GAP}{_BYTE}(?![\w.]|{_GAP}\d)(?:\s*[)\]])?",
    re.IGNORECASE,
)
_ROW = re.compile(rf"\d{_GAP}\d")  # A row with a broken colour, which is no title.
_NUMBERED = (
    re.compile(r'"?(?P<number>\d{1,5})"?(?:[\s,;|:=]+(?P<name>.+))?'),
    re.compile(r'(?P<name>.+?)\s*[\t,;|:=]\s*"?(?P<number>\d{1,5})"?'),
)


@dataclass(frozen=True)
class _Line:
    name: str
    colour: Colour | None
    where: str


def read_classes(files: Files, kind: str) -> Classes:
    """What the class files beside the data say; no names if there are none."""
    if kind == "defect":  # A list can only name kinds of defect, so a faulty one is left unused.
        try:
            return read_classes(files, "segmentation")
        except UserError:
            return Classes()
    masked = kind == "segmentation"
    classes = _read(files, _NAME_FILES, masked)
    if masked and not classes.names:
        classes = _read(files, pixel_value_files(files), masked)
    dictionary = _read(files, _DICTIONARY_FILES, masked)
    sources = (*classes.sources, *dictionary.sources)
    # A plain list of names often leaves out the background that the dictionary has.
    if set(classes.names) < set(dictionary.names):
        classes = dictionary
    elif dictionary.palette and set(classes.names) == set(dictionary.names):
        colours = dict(zip(dictionary.names, dictionary.palette, strict=True))
        classes = replace(classes, palette=tuple(colours[name] for name in classes.names))
    if masked and not classes.palette:
        try:
            listed = _read(files, ("palette.txt",), masked, needs_colours=True)
            classes, sources = replace(classes, palette=listed.palette), sources + listed.sources
        except UserError as error:  # Training on class indices does not need the colours.
            classes = replace(classes, notes=(f"The palette is not used. {error}",))
    return replace(classes, sources=sources)


def pixel_value_files(files: Files) -> tuple[str, ...]:
    """Roboflow gives this name to the classes of its masks, and to its lists of images too."""
    names = [name for name in files.others if posixpath.basename(name) == "_classes.csv"]
    is_of_masks = names and keyword(files.text(names[0])[:20]).startswith("pixelvalue")
    return ("_classes.csv",) if is_of_masks else ()


def _read(
    files: Files, basenames: tuple[str, ...], masked: bool, needs_colours: bool = False
) -> Classes:
    found = [name for name in files.others if posixpath.basename(name).lower() in basenames]
    if not found:
        return Classes()
    file = min(found, key=lambda name: (name.count("/"), name))
    lines = _lines(files.text(file), file, needs_colours)
    if any(is_image(word) for line in lines for word in re.split(_GAP, line.name)):
        return Classes()  # A labels.txt that labels images; another reader takes that.
    numbered = _by_number(lines)
    by_number = numbered or dict(enumerate(lines))
    if needs_colours and any(line.name.isdigit() for line in by_number.values()):
        raise UserError(f"{file}: write each colour as three numbers, red, green and blue.")
    ignores = False
    if masked and len(by_number) > 1 and np.diff(sorted(by_number)).min() >= SHADE_GAP:
        by_number = dict(enumerate(by_number[number] for number in sorted(by_number)))
    elif masked:
        ignores = by_number.pop(IGNORE_INDEX, None) is not None
    first = 0 if masked else min(by_number, default=0)
    names: dict[str, Colour | None] = {}
    for number in range(first, max(by_number, default=-1) + 1):
        line = by_number.get(number, _Line("" if number else "background", (0, 0, 0), file))
        if line.name in names:
            raise UserError(f"{line.where}: the class {line.name!r} is listed twice. Keep one.")
        names[line.name or f"class_{number}"] = line.colour
    palette = tuple(colour for colour in names.values() if colour)
    palette = palette if len(palette) == len(names) else ()
    sources, is_plain = (file,) * bool(names), not (numbered or palette)
    return Classes(tuple(names), palette, file, sources, first, ignores=ignores, is_plain=is_plain)


def _lines(text: str, file: str, needs_colours: bool) -> list[_Line]:
    """The lines below any title and header, each with its colour taken out."""
    texts = _texts(text)
    header = next((number for number in list(texts)[:10] if _is_header(texts, number)), 0)
    texts = {number: text for number, text in texts.items() if number > header}
    if len(texts) == 1 and not _COLOUR.search(only := next(iter(texts.values()))):
        return [_Line(unquote(name), None, file) for name in re.split(r"[,;\t]", only)]

    lines = [_take_colour(text, f"{file}, line {number}") for number, text in texts.items()]
    table = read_table(text, file, _HEADINGS, lambda cells: False) if header else None
    if table and table.columns.keys() >= {"r", "g", "b"}:  # In whatever order.
        lines = [_from_columns(table.named(row), row.where) for row in table.rows]
    elif not needs_colours and 2 * sum(bool(line.colour) for line in lines) < len(lines):
        return [_Line(_unquote_whole(t), None, f"{file}, line {n}") for n, t in texts.items()]
    elif not header:
        lines = list(dropwhile(lambda line: not line.colour and not _ROW.search(line.name), lines))
    for line in lines:
        if line.colour is None:
            raise UserError(f"{line.where}: expected a colour, such as 255,0,0 or #ff0000.")
    return lines


def _texts(whole: str) -> dict[int, str]:
    """The filled lines by number, without comments and without a title that stands apart."""
    texts = {}
    for number, text in enumerate(whole.split("\n"), 1):
        text = re.sub(r'(^|[,;\t])""(?=[,;\t]|$)', r"\1", text).strip().strip(",;\t ")
        if text and not re.match(r"#(?![0-9a-fA-F]{6})|sep=.?$|__ignore__$", text):
            texts[number] = text
    if len(texts) > 2:
        first, *rest = texts
        apart = rest[0] > first + 1 and rest[-1] - rest[0] == len(rest) - 1
        # A lone word, such as "background", is a class even there.
        wordy = " " in texts[first] and not _COLOUR.search(texts[first])
        if (apart and wordy and not texts[first][0].isdigit()) or re.search(r"\w:$", texts[first]):
            del texts[first]
    return texts


def _from_columns(cells: dict[str, str], where: str) -> _Line:
    line = _take_colour(",".join(str(whole_number(cells.get(c, ""))) for c in "rgb"), where)
    return replace(line, name=",".join(cells[c] for c in ("number", "name") if c in cells))


def _unquote_whole(text: str) -> str:
    """Text without quotes around all of it; those around a part of it stay."""
    return text if re.search(r'"\s*[,;\t]\s*"', text) else unquote(text)


def _is_header(texts: dict[int, str], number: int) -> bool:
    cells = [keyword(cell) for cell in re.split(r"[,;\t|]", texts[number])]
    columns = {column for column, known in _HEADINGS.items() if set(cells) & set(known)}
    # A class may be called "red" or "label"; only on the first line is "label" a heading.
    alone = columns == {"name"} and len(cells) == 1 and number == min(texts)
    return alone or len(columns) > 1


def _take_colour(text: str, where: str) -> _Line:
    match = _COLOUR.search(text)
    if match is None:
        return _Line(text, None, where)
    red, green, blue = bytes.fromhex(match[1]) if match[1] else map(int, match.groups()[1:])
    parts = (part.strip("\"',;:=|\t ") for part in (text[: match.start()], text[match.end() :]))
    colour = (red, green, blue) if max(red, green, blue) < 256 else None
    return _Line(",".join(filter(None, parts)), colour, where)


def _by_number(lines: list[_Line]) -> dict[int, _Line]:
    """The lines by the class numbers that they carry; empty if the numbers are part of names."""
    for pattern in _NUMBERED:
        matches = [pattern.fullmatch(line.name) for line in lines]
        start = next((i for i, match in enumerate(matches) if match), 0)  # Past any title.
        numbered = {
            int(match["number"]): replace(line, name=(match["name"] or "").strip("\"' "))
            for line, match in zip(lines, matches, strict=True)
            if match and (match["name"] or line.colour)
        }
        names = [line.name for line in numbered.values() if line.name]
        whole = len(numbered) == len(lines) - start > start
        if whole and min(numbered) <= 1 and len(set(names)) == len(names):
            return numbered
    return {}
