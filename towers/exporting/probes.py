"""Made-up inputs on which an export must match its checkpoint. They need none of the run's data."""

from __future__ import annotations

import io
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import tensorflow as tf
from PIL import Image

from towers.data.feeding.resizing import resize_image, with_channels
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


def make_probes(inputs: Mapping[str, tf.TensorSpec], task: Task) -> Probes:
    rng = np.random.default_rng(0)
    batch = {name: _draw(rng, spec, name == "image") for name, spec in inputs.items()}
    image = batch.get("image")
    if image is None or image.dtype != np.uint8 or image.shape[3] not in (1, 3):
        return Probes(batch, None)
    _, height, width, channels = image.shape
    files, is_standard = [], True
    for row, (kind, down, across) in enumerate(_FILES):
        files.append(_file(rng, kind, (height * down, width * across)))
        pixels = with_channels(decode_image(files[-1]), channels)
        sample = {name: values[row] for name, values in batch.items()} | {"image": pixels}
        image[row] = task.prepare(sample, (height, width))["image"]
        is_standard &= np.array_equal(image[row], resize_image(pixels, (height, width)))
    return Probes(batch, np.array(files, object) if is_standard else None)


def check_agreement(expected: Arrays, found: Arrays) -> float:
    """The largest difference: of numbers, relative above 1; of classes, the share that differs."""
    differences = []
    for name, wanted in expected.items():
        if found[name].shape != wanted.shape:
            difference = np.inf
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
    return max(differences)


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
