"""Small images, folders and zips for the readers' tests."""

import io
import zipfile

import numpy as np
from PIL import Image

from towers.data.io.images import decode_pixels
from towers.data.io.options import Reading
from towers.data.io.pixels import as_bytes
from towers.data.layouts import open_dataset


def encode(pixels, format="PNG", **options):
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def pixels(seed, shape=(12, 10, 3)):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def picture(seed, format="PNG"):
    return encode(pixels(seed), format)


def blot(value=1):
    mask = np.zeros((12, 10), np.uint8)
    mask[2:6, 3:8] = value
    return mask


def mask_file(value=255, format="PNG"):
    return encode(blot(value), format)


def write_folder(root, files):
    root.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return str(root)


def write_zip(path, files):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return str(path)


def labelled(dataset):
    """Each split's sample names with their class names."""
    return {
        split: {n: dataset.class_names[k] for n, k in zip(one.names, one.labels, strict=True)}
        for split, one in dataset.splits.items()
    }


def decode_image(data):
    """As a run of 8 bits sees the file."""
    return as_bytes(decode_pixels(data))


def guess_kind(path):
    return open_dataset(path, None, reading=Reading(skip_bad=True)).findings.kind


def class_list(names):
    return {"classes.txt": names} if names else {}
