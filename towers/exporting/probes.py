"""Made-up inputs on which an export must match its checkpoint. They need none of the run's data."""

from __future__ import annotations

import io
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import tensorflow as tf
from PIL import Image

from towers.data.feeding.resizing import covered_size, mirror_to, resize_image, with_channels
from towers.data.reading.images import decode_image
from towers.errors import TrainingError
from towers.tasks.base import Arrays, Task

TOLERANCE = 1e-3
# Each file's format, and its sides in multiples of the model's. Halving is exact on every
# machine, so no pixel that rounds the other way can fail a sound export.
_FILES = (("JPEG", 2, 2), ("PNG", 1, 1), ("BMP", 1, 2))
COUNT = len(_FILES)


@dataclass(frozen=True)
class Probes:
    batch: dict[str, np.ndarray]  # As training would prepare it.
    files: np.ndarray | None  # That its images came from; None if a graph cannot prepare those.
    pictures: list[np.ndarray]  # Its images, before they were resized.


def make_probes(
    inputs: Mapping[str, tf.TensorSpec], task: Task, scale: float | None = None, tiled: bool = False
) -> Probes:
    rng = np.random.default_rng(0)
    batch = {name: _draw(rng, spec, name == "image") for name, spec in inputs.items()}
    image = batch.get("image")
    if image is None or image.dtype != np.uint8 or image.shape[3] not in (1, 3):
        return Probes(batch, None, [] if image is None else list(image))
    size, channels = image.shape[1:3], image.shape[3]
    files, pictures, is_standard = [], [], True
    for row, (kind, down, across) in enumerate(_FILES):
        # Two tiles that overlap, one above the other.
        own = (size[0] + 7, size[1] - 5) if tiled else (size[0] * down, size[1] * across)
        files.append(_file(rng, kind, own))
        pictures.append(pixels := with_channels(decode_image(files[-1]), channels))
        sample = {name: values[row] for name, values in batch.items()} | {"image": pixels}
        covered = covered_size(own, size, scale)
        prepared = task.prepare(sample, covered)["image"]
        is_standard &= np.array_equal(prepared, resize_image(pixels, covered))
        image[row] = mirror_to(prepared, size)
    return Probes(batch, np.array(files, object) if is_standard else None, pictures)


def check_agreement(expected: Arrays, found: Arrays) -> float:
    """The largest difference: of numbers, relative above 1; of classes, the share that differs."""
    differences = []
    for name, wanted in expected.items():
        if found[name].shape != wanted.shape:
            difference = np.inf
        elif name.startswith("region_"):  # One cell that rounds the other way may split a region.
            continue
        elif wanted.dtype.kind == "f":
            difference = np.max(np.abs(found[name] - wanted) / np.maximum(np.abs(wanted), 1))
        else:
            difference = np.mean(found[name] != wanted)
        if not difference <= TOLERANCE:
            raise TrainingError(
                f"The export's {name!r} is {difference:.2g} away from the checkpoint's, where "
                f"{TOLERANCE} is allowed, so no version was written. Check that the model's "
                "predictions are finite, not random, and independent of the batch's size."
            )
        differences.append(float(difference))
    return max(differences, default=0.0)


def _draw(rng: np.random.Generator, spec: tf.TensorSpec, is_image: bool) -> np.ndarray:
    shape = (COUNT, *spec.shape)
    if spec.dtype == tf.string:
        return np.full(shape, b"text", object)
    # Whole numbers may be indices, and only 0 is sure to be one.
    values = rng.random(shape) * (1 if spec.dtype.is_floating else 256 * is_image)
    return np.asarray(values, spec.dtype.as_numpy_dtype)


def _file(rng: np.random.Generator, kind: str, size: tuple[int, int]) -> bytes:
    """Patches of colour under fine noise, so that coarse and fine layers both have work."""
    patches = resize_image(rng.integers(0, 224, (5, 5, 3), np.uint8), size)
    file = io.BytesIO()
    Image.fromarray(patches + rng.integers(0, 32, patches.shape, np.uint8)).save(file, kind)
    return file.getvalue()
