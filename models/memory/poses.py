"""Makes more of a few good pictures, by copies that are turned and shifted as the parts are."""

from __future__ import annotations

import functools
import itertools

import cv2
import numpy as np

from towers.data.feeding.sampler import evenly_spaced, uniforms
from towers.data.scan.likeness import grey_of
from towers.data.source import Pool, Sample, Source, Subset

_WANTED, _MOST_COPIES = 160, 16  # Pictures in all, and of each.
_COMPARED = 9
_SIDE = 64  # Of the pictures that are compared, as the root of their area.
_ANGLES = range(-180, 180, 5)
_MATCH, _GAIN = 0.6, 0.1  # The correlation that makes a pose, and what turning must add to it.
_ANY_WAY = 45  # Parts that turn this far are taken to lie at any angle.
_LEAST_SHIFT, _MOST_SHIFT = 0.01, 0.1  # As shares of a side.


def with_copies(source: Source) -> Source:
    good = Subset(source, np.flatnonzero(source.labels == 0))
    each = min(_WANTED // max(len(good), 1), _MOST_COPIES)
    return _Copies(good, each) if each > 1 else good


class _Copies(Pool):
    """The first of each picture's copies is the picture itself."""

    def __init__(self, source: Source, each: int) -> None:
        indices = np.repeat(np.arange(len(source)), each).tolist()
        names, groups = ([listed[i] for i in indices] for listed in (source.names, source.groups))
        super().__init__([(source, index) for index in indices], names, groups)
        self._source, self._each = source, each

    @functools.cached_property
    def _ranges(self) -> tuple[float, float]:
        picks = evenly_spaced(len(self._source), _COMPARED)
        return pose_ranges([np.atleast_3d(self._source.get(index)["image"]) for index in picks])

    def get(self, index: int) -> Sample:
        sample, copy = super().get(index), index % self._each
        if not copy:
            return sample
        (turn, shift), image = self._ranges, np.asarray(sample["image"])
        dice = uniforms(np.array([index]), 3)[0] - 0.5
        # Spread evenly, so that a few copies leave no wide gap between their angles.
        angle = turn * ((2 * (copy + dice[0]) / self._each + 1) % 2 - 1)
        moved = _moved(image, angle, 2 * shift * dice[1:] * image.shape[1::-1])
        return sample | {"image": moved.reshape(image.shape)}


def pose_ranges(images: list[np.ndarray]) -> tuple[float, float]:
    """How far the parts turn, in degrees, and shift, as a share of a side. Textures do neither."""
    height, width = images[0].shape[:2]
    size = [max(round(side * _SIDE / np.sqrt(height * width)), 8) for side in (width, height)]
    small = [
        cv2.resize(grey_of(each).astype(np.float32), size, None, 0, 0, cv2.INTER_AREA)
        for each in images
    ]
    shapes = [cv2.GaussianBlur(x, (0, 0), 1) - cv2.GaussianBlur(x, (0, 0), 8) for x in small]
    poses = [pose for pair in itertools.pairwise(shapes) if (pose := _pose(*pair))]
    if 2 * len(poses) < len(images) - 1 or not poses:
        return 0.0, _LEAST_SHIFT
    turn, shift = np.quantile(poses, 0.75, axis=0).tolist()
    return 180.0 if turn >= _ANY_WAY else turn, min(max(shift, _LEAST_SHIFT), _MOST_SHIFT)


def _pose(one: np.ndarray, other: np.ndarray) -> tuple[float, float] | None:
    """The turn and the shift that lay one picture on the other, if any do."""
    margins = np.array(one.shape) // 8
    middle = other[margins[0] : -margins[0], margins[1] : -margins[1]]
    if not (one.std() and middle.std()):
        return None
    matches = np.array(
        [cv2.matchTemplate(_moved(one, angle), middle, cv2.TM_CCOEFF_NORMED) for angle in _ANGLES]
    )
    best = matches.max(axis=(1, 2))
    if best.max() < _MATCH:
        return None
    # The least turn that does nearly as well, since a round part matches at every angle.
    chosen = np.argmin(np.where(best >= best.max() - _GAIN, np.abs(_ANGLES), np.inf))
    place = np.unravel_index(matches[chosen].argmax(), matches.shape[1:])
    return float(abs(_ANGLES[int(chosen)])), float(np.max(abs(place - margins) / one.shape))


def _moved(image: np.ndarray, angle: float, shift: np.ndarray | float = 0.0) -> np.ndarray:
    height, width = image.shape[:2]
    matrix = cv2.getRotationMatrix2D(((width - 1) / 2, (height - 1) / 2), float(angle), 1)
    matrix[:, 2] += np.rint(shift)  # By whole pixels, which blurs nothing.
    flags = cv2.INTER_CUBIC if image.dtype == np.uint8 else cv2.INTER_LINEAR  # It would overshoot.
    return cv2.warpAffine(image, matrix, (width, height), None, flags, cv2.BORDER_REFLECT_101)
