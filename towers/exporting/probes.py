"""Made-up inputs on which an export must match its checkpoint. They need none of the run's data."""

from __future__ import annotations

import io
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import tensorflow as tf
from PIL import Image

from towers.data.geometry.resizing import covered_size, mirror_to, resize_image, with_channels
from towers.data.io.images import decode_pixels, encode_png
from towers.data.io.pixels import PixelScale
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
    pixel_scale: PixelScale | None = None

    def unscaled(self) -> Probes:
        """With the images in the values of files, as an export takes them."""
        if self.pixel_scale is None or self.pixel_scale.value_range is None:
            return self
        low, high = self.pixel_scale.value_range
        image = self.batch["image"].astype(np.float64) * (high - low) + low
        return replace(self, batch=self.batch | {"image": image.astype(np.float32)})


def make_probes(
    inputs: Mapping[str, tf.TensorSpec],
    task: Task,
    scale: float | None = None,
    tiled: bool = False,
    pixel_scale: PixelScale | None = None,
) -> Probes:
    rng = np.random.default_rng(0)
    batch = {name: _draw(rng, spec, name == "image") for name, spec in inputs.items()}
    image = batch.get("image")
    values = pixel_scale or PixelScale()
    if image is None or image.shape[3] not in (1, 3) or not _fits_in_files(image, values):
        return Probes(batch, None, [] if image is None else list(image), pixel_scale)
    size, channels = image.shape[1:3], image.shape[3]
    files, pictures, is_standard = [], [], True
    for row, (kind, down, across) in enumerate(_FILES):
        # Two tiles that overlap, one above the other.
        own = (size[0] + 7, size[1] - 5) if tiled else (size[0] * down, size[1] * across)
        files.append(_file(rng, kind, own) if values.takes_bytes else _deep_file(rng, own, values))
        pictures.append(pixels := with_channels(values(decode_pixels(files[-1])), channels))
        sample = {name: values[row] for name, values in batch.items()} | {"image": pixels}
        covered = covered_size(own, size, scale)
        prepared = task.prepare(sample, covered)["image"]
        is_standard &= np.array_equal(prepared, resize_image(pixels, covered))
        image[row] = mirror_to(prepared, size)
    return Probes(batch, np.array(files, object) if is_standard else None, pictures, pixel_scale)


def _fits_in_files(image: np.ndarray, values: PixelScale) -> bool:
    """A graph decodes no TIFF, and a PNG holds only whole numbers from 0 to 65535."""
    if values.value_range is None or values.takes_bytes:
        return image.dtype == np.uint8 or values.value_range is not None
    low, high = values.value_range
    return min(high, 2**16) - max(low, 0) >= max(16, (high - low) * 0.7)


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


def _deep_file(rng: np.random.Generator, size: tuple[int, int], values: PixelScale) -> bytes:
    low, high = np.clip(values.value_range or (), 0, 2**16 - 1)
    shares = decode_pixels(_file(rng, "PNG", size)) / 255
    return encode_png(np.rint(low + shares * (high - low)).astype(np.uint16))
