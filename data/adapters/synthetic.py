"""Built-in data for the demo and the tests. Each sample is drawn from its split and index."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import cv2
import numpy as np

from towers.data.scan.classes import DEFECT_CLASSES
from towers.data.source import NO_LABEL, SPLITS, Dataset, Sample, Source
from towers.errors import UserError

_SHAPES = ("disc", "square", "triangle", "cross", "ring")


def _noise(rng: np.random.Generator, cells: tuple[int, int], shape: tuple[int, int]) -> np.ndarray:
    coarse = rng.standard_normal(cells, np.float32)
    return cv2.resize(coarse, shape[::-1], interpolation=cv2.INTER_CUBIC)


def _surface(rng: np.random.Generator, label: int) -> Sample:
    """Brushed metal under uneven light, with harmless stains and glints, and perhaps a crack."""
    shape = height, width = 128, 64
    image = rng.uniform(105, 175) + 10 * _noise(rng, (3, 2), shape)
    image += 5 * _noise(rng, (12, 48), shape) + 4 * rng.standard_normal(shape, np.float32)
    for _ in range(rng.integers(1, 5)):
        mark = np.zeros(shape, np.float32)
        centre = int(rng.integers(width)), int(rng.integers(height))
        stain = rng.random() < 0.6
        cv2.circle(mark, centre, int(rng.integers(3, 7) if stain else 1), 1, cv2.FILLED)
        strength = rng.uniform(-30, -15) if stain else rng.uniform(30, 60)
        image += strength * cv2.GaussianBlur(mark, (0, 0), 2 if stain else 0.7)
    mask = np.zeros(shape, np.uint8)
    if label:
        angles = rng.uniform(0, np.pi) + rng.normal(0, 0.45, rng.integers(6, 11))
        path = np.cumsum(5 * np.stack([np.cos(angles), np.sin(angles)], axis=1), axis=0)
        path += rng.uniform((16, 16), (width - 16, height - 16)) - path.mean(axis=0)
        cv2.polylines(mask, [path.round().astype(np.int32)], False, 1, 2)
        image *= 1 - rng.uniform(0.5, 0.7) * cv2.GaussianBlur(mask.astype(np.float32), (0, 0), 0.6)
    return {"image": _to_uint8(image[..., None]), "mask": mask}


def _shape(rng: np.random.Generator, name: str, size: int, radius: float) -> np.ndarray:
    """The pixels of a shape at a random place and angle, so a flip never changes its class."""
    y, x = np.mgrid[:size, :size] - rng.uniform(radius, size - radius, (2, 1, 1))
    angle = rng.uniform(0, 2 * np.pi) if name == "triangle" else rng.uniform(-0.2, 0.2)
    u = (x * np.cos(angle) + y * np.sin(angle)) / radius
    v = (y * np.cos(angle) - x * np.sin(angle)) / radius
    distance, box = np.hypot(u, v), np.maximum(abs(u), abs(v))
    return {
        "disc": distance < 0.9,
        "square": box < 0.8,
        "triangle": (v > -0.55) & (v < 1.1 - np.sqrt(3) * abs(u)),
        "cross": (box < 1) & (np.minimum(abs(u), abs(v)) < 0.28),
        "ring": (distance < 1) & (distance > 0.6),
    }[name]


def _backdrop(rng: np.random.Generator, size: int) -> np.ndarray:
    return rng.uniform(20, 80, 3) + 8 * _noise(rng, (4, 4), (size, size))[..., None]


def _one_shape(rng: np.random.Generator, label: int) -> Sample:
    image = _backdrop(rng, 32)
    image[_shape(rng, _SHAPES[label], 32, rng.uniform(9, 13))] = rng.uniform(120, 255, 3)
    return {"image": _to_uint8(image + rng.normal(0, 5, image.shape))}


def _scene(rng: np.random.Generator, label: int) -> Sample:
    """Warm discs and cool squares that may overlap."""
    image, mask = _backdrop(rng, 64), np.zeros((64, 64), np.uint8)
    for index in rng.permutation([1, 2, int(rng.integers(1, 3))]):
        inside = _shape(rng, _SHAPES[index - 1], 64, rng.uniform(8, 14))
        colour = rng.uniform((160, 70, 40), (255, 200, 150))
        image[inside], mask[inside] = colour if index == 1 else colour[::-1], index
    return {"image": _to_uint8(image + rng.normal(0, 5, image.shape)), "mask": mask}


def _to_uint8(image: np.ndarray) -> np.ndarray:
    return image.clip(0, 255).astype(np.uint8)


@dataclass(frozen=True)
class _Recipe:
    draw: Callable[[np.random.Generator, int], Sample]
    class_names: tuple[str, ...]
    labels: tuple[int, ...]  # Repeated through each split.
    sizes: tuple[int, int, int]


_RECIPES = {
    "defect": _Recipe(_surface, DEFECT_CLASSES, (0, 1, 0), (256, 48, 96)),
    "classification": _Recipe(_one_shape, _SHAPES, (0, 1, 2, 3, 4), (2000, 200, 400)),
    "segmentation": _Recipe(_scene, ("background", *_SHAPES[:2]), (NO_LABEL,), (256, 32, 64)),
}


class _Drawn(Source):
    def __init__(self, recipe: _Recipe, split: str) -> None:
        self._draw, self._stream = recipe.draw, SPLITS.index(split)
        size = recipe.sizes[self._stream]
        super().__init__(np.resize(recipe.labels, size), [f"{split}/{i:04}" for i in range(size)])

    def get(self, index: int) -> Sample:
        return self._draw(np.random.default_rng([self._stream, index]), int(self.labels[index]))


def synthetic_dataset(kind: str) -> Dataset:
    if kind not in _RECIPES:
        raise UserError(f"There is no built-in {kind!r} data. Give --data_dir.")
    recipe = _RECIPES[kind]
    return Dataset(
        train=_Drawn(recipe, "train"),
        val=_Drawn(recipe, "val"),
        test=_Drawn(recipe, "test"),
        class_names=recipe.class_names,
        name="synthetic",
        layout="built-in synthetic",
        synthetic=True,
        notes=("This is built-in synthetic data; its figures say nothing about real images.",),
    )
