"""What goes wrong with a line's camera, simulated on real pictures. For benchmarks and tests."""

from __future__ import annotations

from collections.abc import Callable

import cv2
import numpy as np

Change = Callable[[np.ndarray, np.random.Generator], np.ndarray]


def changed(image: np.ndarray, change: Change, seed: int = 0) -> np.ndarray:
    """Of a uint8 picture with an axis of channels."""
    result = change(image.astype(np.float32), np.random.default_rng(seed))
    return np.rint(result).clip(0, 255).astype(np.uint8).reshape(image.shape)


def _noise(image: np.ndarray, rng: np.random.Generator, deviation: float = 1) -> np.ndarray:
    """A sensor adds its noise after the lens, so a real fault is not perfectly smooth."""
    return np.atleast_3d(image) + rng.normal(0, deviation, (*image.shape[:2], 1))


def _size(image: np.ndarray) -> float:
    return float(np.sqrt(image.shape[0] * image.shape[1]))


def _defocused(share: float) -> Change:
    return lambda x, rng: _noise(cv2.GaussianBlur(x, (0, 0), share * _size(x)), rng)


def _shaken(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return _noise(cv2.blur(image, (int(0.06 * _size(image)), 1)), rng)


def _background(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """An empty belt, as bright as the picture's edge."""
    edge = np.concatenate([image[0], image[-1], image[:, 0], image[:, -1]])
    return _noise(np.broadcast_to(np.median(edge, axis=0), image.shape), rng)


def _half_a_part(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    result, half = _background(image, rng), image.shape[1] // 2
    result[:, :half] = image[:, -half:]
    return result


def _lost(share: float, value: float) -> Change:
    def change(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        image[-int(share * len(image)) :] = value
        return image

    return change


def _covered(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Something dark and out of focus hangs over a half of the lens."""
    across = np.linspace(-1, 1, image.shape[1])[:, None]
    return _noise(image * (0.1 + 0.9 / (1 + np.exp(-20 * across))), rng)


def _spot(radius: float, covering: Change) -> Change:
    """Beside the middle, with a soft edge. A radius of 0.4 covers an eighth of the frame."""

    def change(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        down, across = np.ix_(*(np.linspace(-1, 1, side) for side in image.shape[:2]))
        share = 1 / (1 + np.exp(30 * (np.hypot(down - 0.3, across - 0.3) - radius)))[..., None]
        return _noise(image * (1 - share) + np.atleast_3d(covering(image, rng)) * share, rng)

    return change


def _block_lost(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    height, width = image.shape[:2]
    image[height // 2 : height * 9 // 10, width // 2 : width * 9 // 10] = 128
    return image


def _jpeg(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    file = cv2.imencode(".jpg", image.astype(np.uint8), [cv2.IMWRITE_JPEG_QUALITY, 75])[1]
    return np.asarray(cv2.imdecode(file, cv2.IMREAD_UNCHANGED))


FAULTS: dict[str, Change] = {
    "black": lambda x, rng: 0 * x,
    "white": lambda x, rng: 0 * x + 255,
    "lamp off": lambda x, rng: _noise(0 * x + 3, rng),
    "lamp at a tenth": lambda x, rng: _noise(x / 10, rng),
    "lamp at a third": lambda x, rng: _noise(x / 3, rng),
    "overexposed three times": lambda x, rng: 3 * x,
    "overexposed nine times": lambda x, rng: 9 * x,
    "fogged lens": lambda x, rng: _noise(x.mean() + (x - x.mean()) / 5, rng),
    "out of focus": _defocused(0.01),
    "far out of focus": _defocused(0.03),
    "shaken": _shaken,
    "noise alone": lambda x, rng: rng.uniform(0, 255, x.shape),
    "no part": _background,
    "half a part": _half_a_part,
    "half lost": _lost(0.5, 0),
    "a tenth lost": _lost(0.1, 128),
    "half covered": _covered,
    "a block lost": _block_lost,
    "dirt on the lens": _spot(0.4, lambda x, rng: 0.15 * x),
    "glare": _spot(0.4, lambda x, rng: 0 * x + 300),
    "grease": _spot(0.6, lambda x, rng: cv2.GaussianBlur(x, (0, 0), 0.03 * _size(x))),
    "one lamp of two": lambda x, rng: _noise(x * np.linspace(0.4, 1, x.shape[1])[:, None], rng),
}
# A line does this to its frames every day, so they must stay usable.
HARMLESS: dict[str, Change] = {
    "a tenth darker": lambda x, rng: 0.9 * x,
    "a tenth brighter": lambda x, rng: 1.1 * x,
    "moved by three pixels": lambda x, rng: np.pad(x, [(3, 0), (3, 0), (0, 0)], "edge")[:-3, :-3],
    "saved as JPEG": _jpeg,
}
