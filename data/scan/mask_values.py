"""What the values in a data set's segmentation masks mean. It takes all masks to tell."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace

import numpy as np

from towers.data.io.masks import SHADE_GAP
from towers.data.io.problems import Problems, some
from towers.data.scan.classes import Classes
from towers.data.source import IGNORE_INDEX
from towers.errors import UserError

_VALUE_NAME = re.compile(r"value_(1?\d?\d|2[0-4]\d|25[0-5])")


@dataclass
class MaskSurvey:
    """The values that each mask stores, and how many pixels hold each."""

    counts: np.ndarray = field(default_factory=lambda: np.zeros(256, np.int64))
    values: dict[str, np.ndarray] = field(default_factory=dict)
    jpeg: str = ""  # One of the masks that are JPEGs.

    def add(self, where: str, counts: np.ndarray, is_jpeg: bool) -> None:
        self.counts += counts
        self.values[where] = np.flatnonzero(counts).astype(np.uint8)
        self.jpeg = self.jpeg or (where if is_jpeg else "")


def interpret_masks(
    classes: Classes, survey: MaskSurvey, problems: Problems
) -> tuple[Classes, np.ndarray]:
    """The classes and each stored value's class, or one error with all problems so far."""
    if len(classes.names) == 1 and not classes.ignores:
        problems.add(
            classes.file,
            f"it names only {classes.names[0]!r}, which makes that class 0. "
            "Put the background on a line before it.",
        )
        problems.raise_if_any()
    table, classes = _value_table(survey.counts, classes)
    enough = len(classes.palette) >= len(classes.names)
    classes = replace(classes, palette=classes.palette[: len(classes.names)] if enough else ())
    with problems.at(""):
        _refuse_ambiguity(survey, table, classes)
        _check_range(survey, table, classes, problems)
    problems.raise_if_any()

    counts = np.bincount(table, survey.counts, 256)[: len(classes.names)]
    present = np.flatnonzero(counts)
    if survey.values and len(present) < (1 if classes.expected else 2):
        raise UserError(
            f"The masks hold only the value {some(np.flatnonzero(survey.counts))}, so there are "
            "no two classes to tell apart. Check how the masks were exported."
        )
    shares = [
        f"{name} {100 * count / max(1, counts.sum()):.3g}%"
        for name, count in zip(classes.names, counts, strict=True)
    ]
    classes = classes.noting(f"Share of the pixels: {some(shares, 30)}.")
    if survey.counts[IGNORE_INDEX] and table[IGNORE_INDEX] == IGNORE_INDEX:
        classes = classes.noting(f"Mask pixels with the value {IGNORE_INDEX} are ignored.")
    classes, indices = classes.as_expected(present.tolist())
    renumbered = np.full(256, IGNORE_INDEX, np.uint8)
    renumbered[present] = indices[present]
    return classes, renumbered[table]


def _value_table(counts: np.ndarray, classes: Classes) -> tuple[np.ndarray, Classes]:
    """The class of each stored value, and the classes, named and with a note on any change."""
    table, values = np.arange(256, dtype=np.uint8), np.flatnonzero(counts)
    highest = int(values[values != IGNORE_INDEX].max(initial=0))
    borrowed = bool(classes.expected) and not classes.names
    names = classes.names or classes.expected
    matches = [_VALUE_NAME.fullmatch(name) for name in names]
    note = ""
    if borrowed and all(matches):
        table[:IGNORE_INDEX] = len(names)  # Any other value is out of range.
        table[[int(match[1]) for match in matches if match]] = np.arange(len(names))
    elif classes.ignores or len(values) < 2 or highest in range(1, len(names)):
        pass
    elif np.diff(values).min() >= SHADE_GAP and len(names) in (0, len(values)):
        black_and_white = values.tolist() == [0, 255]
        if black_and_white or not borrowed:  # The run's masks may have had other shades.
            table[values] = np.arange(len(values))
            note = f"Mask values {some(values, 16)} are read as classes 0 to {len(values) - 1}."
        if not names and not black_and_white:  # Such names let later data be read exactly.
            names = tuple(f"value_{value}" for value in values)
    elif len(names) in (0, 2) and _has_soft_edges(counts):
        table = (table >= 128).astype(np.uint8)
        note = "The masks are black and white with soft edges; values from 128 up are class 1."
    used = table[values]
    count = max(2, int(used[used != IGNORE_INDEX].max(initial=0)) + 1)
    classes = replace(classes, names=names or tuple(f"class_{i}" for i in range(count)))
    return table, classes.noting(note) if note else classes


def _has_soft_edges(counts: np.ndarray) -> bool:
    """Soft edges hold many shades, all rare beside black and white, and no grey stands out."""
    shades, greys = counts[1:255], counts[32:224]
    commonest = np.convolve(greys, np.ones(SHADE_GAP)).max()
    return bool(
        np.count_nonzero(counts) > SHADE_GAP
        and shades[127:].any()
        and shades.max() < counts[255]
        and shades.sum() < counts[[0, 255]].sum()
        and commonest <= max(greys.sum() / 3, counts[224:].sum() / 10)
    )


def _refuse_ambiguity(survey: MaskSurvey, table: np.ndarray, classes: Classes) -> None:
    if survey.jpeg and (table == np.arange(256)).all():
        raise UserError(
            f"{survey.jpeg}: JPEG changes a mask's values, so only black and white masks with "
            "two classes survive it. Export the masks again as PNG."
        )
    if table[IGNORE_INDEX] != IGNORE_INDEX or classes.ignores:
        return
    # Ignored pixels outline or accompany the classes. If they never do, 255 may well be a class.
    marked = {w: v for w, v in survey.values.items() if len(v) > 1 and v[-1] == IGNORE_INDEX}
    if marked and all(values[-2] == 0 for values in marked.values()):
        raise UserError(
            f"{some(marked, 2)}: 255 occurs only beside 0, so it could be a class or mark pixels "
            f"to ignore. Save every mask with the indices 0 to {len(classes.names) - 1} of "
            f"{some(classes.names)}; or number the lines of classes.txt and add `255 ignore`."
        )


def _check_range(
    survey: MaskSurvey, table: np.ndarray, classes: Classes, problems: Problems
) -> None:
    count = len(classes.names)
    known = (
        f"{classes.file} names only 0 to {count - 1}. List every class, the background too"
        if classes.file
        else f"the run's classes are {some(classes.names, 10)}. Save the masks as those of the "
        "training data, and copy its class list if it has one"
    )
    for where, values in survey.values.items():
        wrong = values[(table[values] >= count) & (table[values] != IGNORE_INDEX)]
        if wrong.size:
            problems.add(
                where,
                f"the mask holds class {some(wrong)}, but {known}; "
                f"{IGNORE_INDEX} marks pixels to ignore.",
            )
