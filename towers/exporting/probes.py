"""Made-up inputs on which an export must match its checkpoint. They need none of the run's data."""

from __future__ import annotations

import io
import math

import numpy as np
from PIL import Image

from towers.data.geometry.resizing import Size, resize_image
from towers.data.io.images import decode_pixels, encode_png
from towers.data.io.pixels import PixelScale
from towers.data.source import Sample, Source
from towers.errors import TrainingError
from towers.runs.facts import Spec
from towers.runs.job import Job
from towers.tasks.base import Arrays, Task

TOLERANCE = 1e-3
# Each file's format, and its sides in multiples of the model's. Halving and doubling are exact on
# every machine, so no pixel that rounds the other way can fail a sound export.
_FILES = (("JPEG", 2, 2), ("PNG", 2, 1), ("BMP", 1, 0.5))
COUNT = len(_FILES)


class Probes(Source):
    """Its samples are on the run's scale. `pictures` are their images as a camera gives them."""

    def __init__(self, job: Job) -> None:
        super().__init__([0] * COUNT)
        rng, facts = np.random.default_rng(0), job.facts
        self._batch = {
            name: _draw(rng, spec, name == "image") for name, spec in facts.inputs.items()
        }
        self._scale = PixelScale(facts.value_range, takes_bytes=False)
        self.pictures, self.files = list(self._batch.get("image", ())), list[bytes]()
        if facts.value_range:
            low, high = facts.value_range
            self.pictures = [low + (high - low) * image for image in self.pictures]
        if self.pictures and _fits_in_files(self.pictures[0], values := facts.pixel_scale):
            height, width = facts.image_size
            for kind, down, across in _FILES:
                own = math.ceil(height * down), math.ceil(width * across)
                if job.settings.tile:  # Two tiles that overlap, one above the other.
                    own = height + 7, width - 5
                self.files.append(
                    _file(rng, kind, own) if values.takes_bytes else _deep_file(rng, own, values)
                )
            self.pictures = list(map(decode_pixels, self.files))

    def get(self, index: int) -> Sample:
        sample = {name: rows[index, ...] for name, rows in self._batch.items()}
        return sample | ({"image": self._scale(self.pictures[index])} if self.pictures else {})


def prepares_as_usual(task: Task, sample: Sample, size: Size) -> bool:
    """Tells whether the task only resizes an image, which is all that an export can do."""
    image = np.kron(sample["image"], np.ones((2, 2, 1), sample["image"].dtype))
    return np.array_equal(
        task.prepare(sample | {"image": image}, size)["image"], resize_image(image, size)
    )


def _fits_in_files(image: np.ndarray, values: PixelScale) -> bool:
    """A graph decodes no TIFF, and a PNG holds only whole numbers from 0 to 65535."""
    if image.shape[2] not in (1, 3):
        return False
    if values.value_range is None or values.takes_bytes:
        return image.dtype == np.uint8 or values.value_range is not None
    low, high = values.value_range
    return min(high, 2**16) - max(low, 0) >= max(16, (high - low) * 0.7)


def check_agreement(expected: Arrays, found: Arrays) -> float:
    """Returns the largest difference: of numbers, relative above 1; of classes, their share."""
    differences = {}
    for name, given in found.items():
        if given.shape != (wanted := expected[name]).shape:
            differences[name] = np.inf
            continue
        apart = given != wanted
        if wanted.dtype.kind == "f":
            apart = np.abs(given - wanted) / np.maximum(np.abs(wanted), 1)
        if name.startswith("region_"):  # One cell that rounds the other way may split a region.
            differences[name] = apart.reshape(len(apart), -1).max(axis=1).min()
        else:
            differences[name] = apart.max() if wanted.dtype.kind == "f" else apart.mean()
    for name, difference in differences.items():
        if not difference <= TOLERANCE:
            raise TrainingError(
                f"The export's {name!r} is {difference:.2g} away from the checkpoint's, where "
                f"{TOLERANCE} is allowed, so no version was written. Check that the model's "
                "predictions are finite, not random, and independent of the batch's size."
            )
    return float(max(differences.values(), default=0))


def _draw(rng: np.random.Generator, spec: Spec, is_image: bool) -> np.ndarray:
    shape, dtype = (COUNT, *spec.shape), np.dtype(spec.dtype)
    if dtype.kind == "O":
        return np.full(shape, b"text", object)
    # Whole numbers may be indices, and only 0 is sure to be one.
    values = rng.random(shape) * (1 if dtype.kind == "f" else 256 * is_image)
    return np.asarray(values, dtype)


def _file(rng: np.random.Generator, kind: str, size: tuple[int, int]) -> bytes:
    """Patches of colour under fine noise, so that coarse and fine layers both have work."""
    patches = resize_image(rng.integers(0, 224, (5, 5, 3), np.uint8), size)
    file = io.BytesIO()
    Image.fromarray(patches + rng.integers(0, 32, patches.shape, np.uint8)).save(file, kind)
    return file.getvalue()


def _deep_file(rng: np.random.Generator, size: tuple[int, int], values: PixelScale) -> bytes:
    low, high = np.clip(values.value_range or (), 0, 2**16 - 1)
    shares = decode_pixels(_file(rng, "PNG", size)) / 255
    return encode_png(np.rint(low + shares * (high - low)).astype(np.uint16))
