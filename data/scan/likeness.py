"""Tells copies of a picture by their pixels: saved again, resized, brightened, flipped or turned.

Parts on a line look much alike, and a perceptual hash gives many of them the same value. So their
fine detail is compared, and being near is not enough: a copy stands out as the nearest.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterator

import cv2
import numpy as np

from towers.data.io.threads import in_threads
from towers.data.source import NO_LABEL, Source
from towers.data.splits.linking import Links
from towers.errors import UserError

_SIDE, _LEVELS = 32, 7
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
# A copy correlates so well, and is this much nearer than the nearest past a burst of shots.
_LEAST, _NEARER, _RIVAL = 0.7, 0.33, 12
_LEAST_BY_KEY, _NEARER_BY_KEY = 0.55, 0.6  # Only what passes these is compared in full.
# Past so many, pictures are compared within blocks of similar ones, which are drawn several times.
_MOST_AT_ONCE, _BLOCK, _DRAWS = 4096, 512, 8
_FEW_SHADES = 8

DETAIL = np.dtype([("cells", "i1", (_SIDE, _SIDE)), ("is_plain", "?"), ("label", "<i8")])


def detail_of(grey: np.ndarray) -> np.ndarray:
    """One DETAIL. A tiny picture, or one of flat shapes, has no texture that would tell a copy.

    Its cells are a hash, so only equal pixels match.
    """
    detail, (height, width) = np.zeros((), DETAIL), grey.shape
    sampled = grey[:: max(height // _SIDE, 1), :: max(width // _SIDE, 1)]
    is_plain = grey.size < _SIDE**2 or len(np.unique(sampled)) <= _FEW_SHADES
    if not is_plain:
        detail["cells"] = _curvature(grey)
    elif grey.min() < grey.max():
        digest = hashlib.shake_128(grey.astype(np.float32).tobytes()).digest(_SIDE**2)
        detail["cells"] = np.frombuffer(digest, np.int8).reshape(_SIDE, _SIDE)
    detail["is_plain"] = is_plain
    return detail


def _curvature(grey: np.ndarray) -> np.ndarray:
    """Of the brightness on a grid, clipped so that outlines do not drown texture."""
    small = cv2.resize(grey.astype(np.float32), (_SIDE, _SIDE), interpolation=cv2.INTER_AREA)
    curvature = cv2.Laplacian(small, -1)
    strengths = np.abs(curvature).ravel()
    strengths = strengths[strengths > 1e-4 * abs(float(small[0, 0]))]  # The rest is rounding.
    if not len(strengths):
        return np.zeros((_SIDE, _SIDE), np.int8)
    strengths.partition(middle := len(strengths) // 2)
    levels = np.minimum(np.maximum(curvature * (_LEVELS / strengths[middle]), -_LEVELS), _LEVELS)
    return np.asarray(np.rint(levels), np.int8)


def grey_of(image: np.ndarray) -> np.ndarray:
    if image.ndim == 3:
        image = image @ _LUMA if image.shape[2] == len(_LUMA) else image[..., 0]
    return np.nan_to_num(image, posinf=0, neginf=0) if image.dtype.kind == "f" else image


def details_of(source: Source) -> np.ndarray:
    """Empty without images. They have labels only where those tell good from defective."""
    if not len(source) or "image" not in source.get(0):
        return np.zeros(0, DETAIL)

    def described(index: int) -> np.ndarray:
        sample = source.get(index)
        detail = detail_of(grey_of(np.atleast_3d(sample["image"])))
        has_verdict = "mask" in sample or source.lacks_mask(index)
        detail["label"] = source.labels[index] if has_verdict else NO_LABEL
        return detail

    result = np.zeros(len(source), DETAIL)
    for index, one in enumerate(in_threads(described, range(len(source)))):
        if isinstance(one, UserError):
            raise one
        result[index] = one
    return result


def originals(pictures: np.ndarray, among: np.ndarray) -> np.ndarray:
    """For each picture, the first place in `among` of one that it is a copy of, or -1."""
    found, known = np.full(len(pictures), len(among)), _first_places(among)
    places = np.array([i for i in known.values() if not among["is_plain"][i]], int)
    own, others = _Compared(pictures), _Compared(among[places])
    for start in range(0, len(pictures), _BLOCK):
        rows = np.arange(start, min(start + _BLOCK, len(pictures)))
        for row, place in own.copies(
            rows[~pictures["is_plain"][rows]], others, np.arange(len(places))
        ):
            found[row] = min(found[row], places[place])
    exact = [known.get(_content(picture), len(among)) for picture in pictures]
    found = np.minimum(found, np.array(exact, int))
    return np.where(found < len(among), found, -1)


def link_copies(pictures: np.ndarray, links: Links) -> None:
    known = _first_places(pictures)
    for index, picture in enumerate(pictures):
        links.join(index, known.get(_content(picture), index))
    places = np.array([i for i in known.values() if not pictures["is_plain"][i]], int)
    compared, rng = _Compared(pictures, links), np.random.default_rng(0)
    is_many = len(places) > _MOST_AT_ONCE
    for _ in range(_DRAWS if is_many else 1):
        for block in compared.blocks(places, rng) if is_many else [places]:
            for start in range(0, len(block), _BLOCK):
                for pair in compared.copies(block[start : start + _BLOCK], compared, block):
                    links.join(*pair)


def _content(picture: np.void) -> bytes:
    return hashlib.blake2b(picture.tobytes(), digest_size=16).digest()


def _first_places(pictures: np.ndarray) -> dict[bytes, int]:
    """Of each different detail. A blank picture has none, and is a copy of nothing."""
    places: dict[bytes, int] = {}
    for index in np.flatnonzero(pictures["cells"].any(axis=(1, 2))).tolist():
        places.setdefault(_content(pictures[index]), index)
    return places


def _turns(cells: np.ndarray) -> list[np.ndarray]:
    flips = [cells, cells[:, ::-1], cells[:, :, ::-1], cells[:, ::-1, ::-1]]
    return [*flips, *(flip.swapaxes(1, 2) for flip in flips)]


def _unit(rows: np.ndarray) -> np.ndarray:
    rows = rows.astype(np.float32)
    return np.asarray(rows / np.maximum(np.linalg.norm(rows, axis=-1, keepdims=True), 1e-6))


class _Compared:
    """Pictures with their keys. A key sums all flips and turns, so those do not move it."""

    def __init__(self, pictures: np.ndarray, links: Links | None = None) -> None:
        self._pictures, self._links = pictures, links
        rows, columns = np.triu_indices(_SIDE // 2)  # The rest of such a sum repeats these.
        self._keys = np.zeros((len(pictures), len(rows)), np.float32)
        for start in range(0, len(pictures), _BLOCK):
            turns = _turns(pictures["cells"][start : start + _BLOCK])
            self._keys[start : start + _BLOCK] = _unit(
                np.sum([t[:, rows, columns] for t in turns], 0)
            )

    def blocks(self, places: np.ndarray, rng: np.random.Generator) -> Iterator[np.ndarray]:
        """Halves them across random directions. Copies mostly stay together."""
        depth = int(np.ceil(np.log2(len(places) / _BLOCK)))
        sides = self._keys @ rng.standard_normal((self._keys.shape[1], depth), np.float32)
        blocks = [places]
        for level in range(depth):
            ordered = (block[np.argsort(sides[block, level])] for block in blocks)
            blocks = [half for block in ordered for half in np.array_split(block, 2)]
        return iter(blocks)

    def copies(
        self, rows: np.ndarray, others: _Compared, among: np.ndarray
    ) -> Iterator[tuple[int, int]]:
        """Each of these rows with each of its copies among the others."""
        count = min(_RIVAL, len(among) - (others is self))
        if count < 2 or not len(rows):
            return
        likeness = self._keys[rows] @ others._keys[among].T
        if others is self:
            likeness[np.arange(len(rows)), np.flatnonzero(np.isin(among, rows))] = -2
        hopeful = likeness.max(axis=1) >= _LEAST_BY_KEY
        rows, likeness = rows[hopeful], likeness[hopeful]
        nearest = np.argpartition(likeness, -count, axis=1)[:, -count:]
        is_near = _stand_out(
            np.take_along_axis(likeness, nearest, 1), _LEAST_BY_KEY, _NEARER_BY_KEY
        )
        for at in np.flatnonzero(is_near.any(axis=1)).tolist():
            row, places = int(rows[at]), among[nearest[at]]
            if not (
                self._links
                and all(self._links.are_joined(row, p) for p in places[is_near[at]].tolist())
            ):
                yield from (
                    (row, place) for place in self._confirmed(row, others._pictures[places], places)
                )

    def _confirmed(self, row: int, near: np.ndarray, places: np.ndarray) -> list[int]:
        own = self._pictures[row : row + 1]
        turns = _unit(np.concatenate(_turns(own["cells"])).reshape(-1, _SIDE**2))
        likeness = (_unit(near["cells"].reshape(len(near), -1)) @ turns.T).max(axis=1)
        # A small defect on a part that was also photographed without it is no copy.
        labels = near["label"]
        is_alike = (labels == own["label"]) | (labels == NO_LABEL) | (own["label"] == NO_LABEL)
        return list(places[_stand_out(likeness, _LEAST, _NEARER) & is_alike].tolist())


def _stand_out(likeness: np.ndarray, least: float, nearer: float) -> np.ndarray:
    rival = likeness.min(axis=-1, keepdims=True)
    return np.asarray((likeness >= least) & (1 - likeness <= nearer * (1 - rival)))
