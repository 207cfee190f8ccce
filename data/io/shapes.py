"""The shapes of annotation files, drawn as masks in the way of each format's own tool."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

import numpy as np
from PIL import Image, ImageDraw
from pycocotools import mask as coco

from towers.data.io.images import decode_first_picture
from towers.errors import UserError

# pycocotools raises it for every mask, and its users can do nothing about it.
warnings.filterwarnings("ignore", "__array__ implementation", module=r"pycocotools\.")


class _AsLists:
    """Tells pydantic, which only a stored manifest needs, how to write and read an array."""

    @staticmethod
    def __get_pydantic_core_schema__(*_: Any) -> Any:
        from pydantic_core import core_schema

        as_lists = core_schema.plain_serializer_function_ser_schema(np.ndarray.tolist)
        return core_schema.no_info_plain_validator_function(np.array, serialization=as_lists)


Size = tuple[int, int]
Patch = tuple[Any, Any]  # A window of the image, and which of its pixels are inside.
Numbers = Annotated[np.ndarray, _AsLists]

MAX_POINTS = 100_000  # Of one shape.
_FARTHEST = 4  # A point may lie this many image sizes from the origin.
_ELLIPSE_POINTS = 128
_LINE_WIDTH, _POINT_RADIUS = 10, 5  # As LabelMe draws them.


@dataclass(frozen=True, slots=True)
class Shape:
    """`form` names the function in FORMS that draws its `numbers`."""

    name: str
    form: str
    numbers: Numbers
    is_box: bool = False

    @property
    def is_in_pixels(self) -> bool:
        return self.form in ("box", "polygon") or self.form.startswith("outlined")

    @property
    def is_outline(self) -> bool:
        """Otherwise it is a mask, which may well be empty."""
        return self.is_in_pixels or self.form.startswith(("relative", "rings"))


@dataclass(frozen=True, slots=True)
class Drawing:
    """All shapes of one image. Later ones cover earlier ones."""

    shapes: Sequence[Shape]
    size: Size | None = None  # That of the image on which they were drawn, if the file says.

    def mask(self, size: Size, values: dict[str, int]) -> np.ndarray:
        mask = np.zeros(size, np.uint8)
        for shape in self.shapes:
            window, inside = FORMS[shape.form](shape.numbers, size)
            mask[window][inside] = values[shape.name]
        return mask


def numbers_of(values: Any, least: int, what: str) -> np.ndarray:
    """Pairs of finite numbers, as [count, 2]."""
    try:
        pairs = np.array(values, np.float64).reshape(-1, 2)
    except (TypeError, ValueError, OverflowError):
        pairs = np.empty((0, 2))
    if not (least <= len(pairs) <= MAX_POINTS and np.isfinite(pairs).all()):
        raise UserError(
            f"{what} must be {least} to {MAX_POINTS:,} pairs of numbers, not {values!r:.60}."
        )
    return pairs


def turned(points: np.ndarray, degrees: Any, around: np.ndarray) -> np.ndarray:
    """Clockwise, as the image is shown."""
    turn = np.radians(numbers_of([degrees, 0], 1, "a rotation")[0, 0])
    return around + (points - around) @ [
        [np.cos(turn), np.sin(turn)],
        [-np.sin(turn), np.cos(turn)],
    ]


def box_of(
    name: str,
    first: np.ndarray,
    last: np.ndarray,
    degrees: Any = 0,
    around: np.ndarray | None = None,
) -> Shape:
    """From two corners. It turns around its centre, unless another point is given."""
    if not degrees:
        return Shape(name, "box", np.array([first, last]), is_box=True)
    corners = np.array([first, (last[0], first[1]), last, (first[0], last[1])])
    around = corners.mean(axis=0) if around is None else around
    return Shape(name, "polygon", turned(corners, degrees, around), is_box=True)


def ellipse_of(name: str, centre: np.ndarray, radii: np.ndarray, degrees: Any = 0) -> Shape:
    angles = np.linspace(0, 2 * np.pi, _ELLIPSE_POINTS, endpoint=False)
    outline = centre + radii * np.stack([np.cos(angles), np.sin(angles)], axis=1)
    return Shape(name, "polygon", turned(outline, degrees, centre))


def outline_of(name: str, form: str, values: Any) -> Shape:
    """One of the OUTLINES."""
    return Shape(name, f"outlined {form}", numbers_of(values, OUTLINES[form], f"a {form}"))


def _near(points: np.ndarray, size: Size) -> np.ndarray:
    """Drawing takes time and memory with a shape's length, also outside the image."""
    if np.abs(points).max() > _FARTHEST * max(size):
        raise UserError(
            "a shape lies far outside the image, which is {}x{} (height x width). Export the "
            "annotations again, with their images.".format(*size)
        )
    return points


def box(corners: np.ndarray, size: Size) -> Patch:
    """Two corners, on the edges of pixels. A box always covers at least one pixel."""
    (left, top), (right, bottom) = np.sort(np.floor(_near(corners, size) + 0.5), 0).astype(int)
    rows, columns = (top, max(bottom, top + 1)), (left, max(right, left + 1))
    return tuple(slice(max(0, start), max(0, stop)) for start, stop in (rows, columns)), ...


def polygon(points: np.ndarray, size: Size) -> Patch:
    """As COCO draws it. One too thin to cover a pixel's centre keeps its outline."""
    if np.abs(np.diff(_near(points, size), axis=0)).sum() > 10 * size[0] * size[1]:
        raise UserError("a polygon's outline is longer than its image can hold. Draw it again.")
    # Only the window around it is drawn, so that its cost does not grow with the image.
    left, top = np.clip(points.min(axis=0) - 1, 0, np.array(size[::-1]) - 1).astype(int).tolist()
    right, bottom = np.clip(points.max(axis=0) + 2, 1, size[::-1]).astype(int).tolist()
    moved, sides = points - (left, top), (bottom - top, right - left)
    inside = coco.decode(coco.frPyObjects([moved.ravel().tolist()], *sides))[..., 0].view(bool)
    if not inside.any():
        return outlined("polygon", points, size)
    return np.s_[top:bottom, left:right], inside


def relative(draw: Callable[[np.ndarray, Size], Patch], points: np.ndarray, size: Size) -> Patch:
    return draw(points * size[::-1], size)


def runs(numbers: np.ndarray, size: Size) -> Patch:
    """COCO's run-length encoding, after its size: down the columns, and the background first."""
    stated, lengths = tuple(numbers[:2].tolist()), numbers[2:].astype(np.int64)
    if stated != size or lengths.sum() != math.prod(size):
        raise UserError("a run-length mask does not fill its image. Export it again.")
    return ..., np.repeat(np.arange(len(lengths)) % 2 == 1, lengths).reshape(size[::-1]).T


def run_lengths(counts: Any) -> np.ndarray:
    """From a list, or from COCO's text. pycocotools reads that text without checking it."""
    if isinstance(counts, str):
        lengths, value, shift = list[int](), 0, 0
        for code in (ord(letter) - 48 for letter in counts):
            if not 0 <= code < 64 or shift > 30:
                raise UserError("a run-length mask is damaged. Export it again.")
            value, shift = value | (code & 31) << shift, shift + 5
            if not code & 32:  # The number ends. From the fourth on, each is a difference.
                value -= (code & 16) << (shift - 4)
                lengths.append(value + (lengths[-2] if len(lengths) > 2 else 0))
                value = shift = 0
        counts = lengths
    if not (isinstance(counts, list) and counts):
        raise UserError("a run-length mask has no counts. Export it again.")
    if not all(isinstance(n, int | float) and 0 <= n < 2**31 for n in counts):
        raise UserError("a run-length mask is damaged. Export it again.")
    return np.array(counts, np.int64)


def row_runs(numbers: np.ndarray, size: Size) -> Patch:
    """Takes a window's left, top, width and height, and then runs along its rows."""
    (left, top, width, height), lengths = numbers[:4].tolist(), numbers[4:]
    if min(left, top) < 0 or top + height > size[0] or left + width > size[1]:
        raise UserError("a run-length mask leaves its image. Export it again.")
    inside = runs(np.append((width, height), lengths), (width, height))[1].T
    return np.s_[top : top + height, left : left + width], inside


def rings(points: np.ndarray, size: Size) -> Patch:
    """A polygon with holes. A third column numbers its outlines, and 0 is the outer one."""
    outer, *holes = (points[points[:, 2] == ring, :2] for ring in np.unique(points[:, 2]))
    inside = outlined("polygon", outer, size)[1]
    for hole in holes:
        inside &= ~outlined("polygon", hole, size)[1]
    return ..., inside


def starts_and_lengths(text: str) -> np.ndarray:
    """Of a cell of EncodedPixels, as [count, 2]."""
    cells = text.split()
    if len(cells) % 2 or not all(cell.isdecimal() and len(cell) < 10 for cell in cells):
        raise UserError("its EncodedPixels must be pairs of a start and a length. Correct them.")
    return np.array(list(map(int, cells)), np.int64).reshape(-1, 2)


def placed_runs(pairs: np.ndarray, size: Size) -> Patch:
    """Runs down the columns, whose starts count from 1."""
    starts, stops = pairs[:, 0] - 1, pairs.sum(axis=1) - 1
    if starts.min() < 0 or stops.max() > math.prod(size):
        raise UserError("its EncodedPixels leave the image. Count from 1, at the image's size.")
    inside = np.zeros(math.prod(size), bool)
    for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
        inside[start:stop] = True
    return ..., inside.reshape(size[::-1]).T


def outlined(form: str, points: np.ndarray, size: Size) -> Patch:
    """As LabelMe draws it: with the pixels that the outline touches."""
    image = Image.new("L", size[::-1])
    pen, first = ImageDraw.Draw(image), _near(points, size)[0]
    if form == "rectangle":
        pen.rectangle([*points.min(axis=0), *points.max(axis=0)], 1, 1)
    elif form == "circle":
        radius = math.dist(first, points[1])
        pen.ellipse([*(first - radius), *(first + radius)], 1, 1)
    elif form in ("point", "points"):
        for point in points:
            pen.ellipse([*(point - _POINT_RADIUS), *(point + _POINT_RADIUS)], 1, 1)
    elif form in ("line", "linestrip"):
        pen.line(points.ravel().tolist(), 1, _LINE_WIDTH)
    else:
        pen.polygon(points.ravel().tolist(), 1, 1)
    return ..., np.asarray(image) > 0


def pasted(numbers: np.ndarray, size: Size) -> Patch:
    """Takes a corner, and then the bytes of a small picture that is pasted there."""
    (left, top), patch = (
        numbers[:2].tolist(),
        decode_first_picture(bytes(numbers[2:].tolist())).max(axis=2) > 0,
    )
    mask = np.zeros(size, bool)
    patch = patch[max(-top, 0) :, max(-left, 0) :]
    window = mask[max(top, 0) :, max(left, 0) :][: patch.shape[0], : patch.shape[1]]
    window[...] = patch[: window.shape[0], : window.shape[1]]
    return ..., mask


OUTLINES = {  # LabelMe's types of shape, with the least number of points of each.
    **{"polygon": 3, "rectangle": 2, "oriented_rectangle": 4, "rotation": 4, "circle": 2},
    **{"line": 2, "linestrip": 2, "point": 1, "points": 1},
}
# A run's manifest stores these names.
FORMS: dict[str, Callable[[np.ndarray, Size], Patch]] = {
    **{draw.__name__: draw for draw in (box, polygon, rings, runs, row_runs, placed_runs, pasted)},
    **{f"relative {draw.__name__}": partial(relative, draw) for draw in (box, polygon)},
    **{f"outlined {form}": partial(outlined, form) for form in OUTLINES},
}
