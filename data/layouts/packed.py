"""Small images packed into arrays and held in memory: IDX files and NumPy archives."""

from __future__ import annotations

import gzip
import io
import math
import re
import struct
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from towers.data.adapters.arrays import ArraySource
from towers.data.io.files import MAX_FILE_BYTES, Files
from towers.data.io.pixels import extremes_of, span_of
from towers.data.io.problems import Problems, naming, some
from towers.data.layouts.folders import split_within, words
from towers.data.layouts.layout import FOLDERS, WRITTEN, Layout
from towers.data.scan.classes import Classes
from towers.data.scan.listing import Listing
from towers.data.scan.scanner import gather
from towers.data.source import Dataset, Known
from towers.errors import UserError

_IDX_NAME = re.compile(r"idx\d[-.]\w+(\.gz)?$|\.idx(\.gz)?$", re.IGNORECASE)
_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_ROLES = {
    "names": {"names", "classes", "classnames"},
    "labels": {"y", "label", "labels", "target", "targets"},
    "images": {"x", "image", "images", "img", "imgs", "data"},
}
_TOO_LARGE = f"it unpacks past the limit of {MAX_FILE_BYTES >> 30} GiB. Use a folder per class."


def _has_idx(files: Files, kind: str) -> str:
    return next((f"{name} is an IDX file" for name in files.others if _IDX_NAME.search(name)), "")


def _has_npz(files: Files, kind: str) -> str:
    return next((f"{n} holds arrays" for n in files.with_suffix(".npz")), "")


def _read_idx(files: Files, listing: Listing) -> Dataset:
    # Download tools leave each file beside its gzipped twin.
    names = [n for n in files.names if _IDX_NAME.search(n) and f"{n}.gz" not in files]
    listing.used.update(names)
    arrays = {(name, ""): _idx_array(files.read(name), name) for name in names}
    return _dataset(files, arrays, listing.classes)


def _read_npz(files: Files, listing: Listing) -> Dataset:
    arrays: dict[tuple[str, str], np.ndarray] = {}
    names = files.with_suffix(".npz")
    for name in names:
        if found := _npz_arrays(files.read(name), name):
            listing.used.add(name)
        arrays |= {(name, key): array for key, array in found.items()}
    if not arrays:
        raise UserError(
            f"No images or labels are in {some(names)}. "
            "Name the arrays x_train, y_train, x_test and y_test."
        )
    return _dataset(files, arrays, listing.classes)


def _idx_array(data: bytes, name: str) -> np.ndarray:
    raw = io.BytesIO(data)
    stream = gzip.GzipFile(fileobj=raw) if data.startswith(b"\x1f\x8b") else raw
    try:
        zeros, code, rank = struct.unpack(">HBB", stream.read(4))
        if zeros or code not in _IDX_TYPES:
            raise UserError(f"{name} is not an IDX file. Download it again.")
        shape = struct.unpack(f">{rank}I", stream.read(4 * rank))
        size = math.prod(shape) * np.dtype(_IDX_TYPES[code]).itemsize
        if size > MAX_FILE_BYTES:
            raise UserError(f"{name}: {_TOO_LARGE}")
        return np.frombuffer(stream.read(size + 1), _IDX_TYPES[code]).reshape(shape)
    except (OSError, EOFError, ValueError, struct.error, zlib.error) as error:
        raise UserError(f"{name} is truncated or damaged. Download it again.") from error


def _npz_arrays(data: bytes, name: str) -> dict[str, np.ndarray]:
    arrays = {}
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > MAX_FILE_BYTES:
                raise UserError(f"{name}: {_TOO_LARGE}")
            for entry in archive.namelist():
                key = entry.removesuffix(".npy")
                if _role(key) or key.startswith("arr_"):
                    with archive.open(entry) as file:
                        arrays[key] = np.lib.format.read_array(file, allow_pickle=False)
    except (OSError, EOFError, ValueError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        reason = "holds pickled objects, never loaded" if "pickle" in str(error) else "is damaged"
        raise UserError(f"{name} {reason}. Save plain arrays with numpy.savez.") from error
    return arrays


def _role(name: str) -> str | None:
    return next((role for role, known in _ROLES.items() if known & set(words(name))), None)


def _dataset(
    files: Files, arrays: Mapping[tuple[str, str], np.ndarray], classes: Classes
) -> Dataset:
    """Pairs images with labels by what their keys, their files' names or their shapes say."""
    found: dict[tuple[str, str], tuple[str, np.ndarray]] = {}
    for (file, key), array in arrays.items():
        role = _role(key) or ("images" if array.ndim > 2 else "labels")
        split = split_within(key) or split_within(file) or "train"
        where = f"{file} ({key})" if key else file
        if (first := found.setdefault((split, role), (where, array))[0]) != where:
            raise UserError(f"{first} and {where} both hold the {split} {role}. Keep one of them.")

    unlabelled = ("test", "images") in found and ("test", "labels") not in found
    if unlabelled and len(found) > 1:
        classes = classes.noting(
            f"Not used, for want of labels: {found.pop(('test', 'images'))[0]}."
        )
    if ("train", "names") in found:
        where, names = found.pop(("train", "names"))
        classes = replace(
            classes, names=tuple(names.astype(str).ravel().tolist()), file=where, first_number=0
        )
    problems = Problems(files.path)
    sources: dict[str, ArraySource] = {}
    for split in sorted({split for split, _ in found}, key=lambda split: split != "train"):
        for role, other in (("images", "labels"), ("labels", "images")):
            if (split, role) not in found:
                raise UserError(
                    f"{files.path} has {split} {other} but no {split} {role}. Add them."
                )
        (image_place, images), (label_place, labels) = (
            found[split, "images"],
            found[split, "labels"],
        )
        with naming(image_place):
            images = as_stored(_as_images(images))
        with problems.at(label_place):
            texts, codes = _as_labels(labels, len(images))
            classes = classes if sources else classes.or_named_by(texts)
            indices = np.array([classes.index(text) for text in texts], np.int64)
            sources[split] = _Images(images, indices[codes], split)
    problems.raise_if_any()
    return gather(sources, classes)


def _as_images(array: np.ndarray) -> np.ndarray:
    """[count, height, width, 1 or 3]."""
    if array.ndim == 2 and (side := math.isqrt(array.shape[1])) ** 2 == array.shape[1]:
        array = array.reshape(-1, side, side)
    if array.ndim == 3:
        array = array[..., None]
    if array.ndim == 4 and array.shape[3] not in (1, 3, 4):
        array = array.transpose(0, 2, 3, 1)
    if array.ndim != 4 or array.shape[3] not in (1, 3, 4) or not array.size:
        raise UserError("images must have the shape [count, height, width] or [..., channels].")
    return array[..., :3]


def as_stored(array: np.ndarray) -> np.ndarray:
    """uint8, if the values go from 0 to 255 or to 1. Others stay as they are."""
    if array.dtype.kind not in "buif":
        raise UserError(f"pixels must be numbers, not {array.dtype}. Save them as such.")
    if array.dtype == np.uint8 and array.max() > 1:
        return np.ascontiguousarray(array)
    if not 0 <= array.min() <= array.max() <= 255:
        return array
    levels = array * np.float32(255 if array.max() <= 1 else 1)
    return np.rint(levels).astype(np.uint8) if _is_whole(levels) else array


def _is_whole(levels: np.ndarray) -> bool:
    """Floats of fewer digits are a little off the levels that they stand for."""
    return all(
        np.abs(rows - np.rint(rows)).max() < 0.1 for rows in levels[:: len(levels) // 64 + 1]
    )


class _Images(ArraySource):
    """Arrays from files, which are scaled as image files are."""

    def __init__(self, images: np.ndarray, labels: np.ndarray, split: str) -> None:
        super().__init__({"image": images}, labels)
        self.names = self.groups = [f"{split}/{i:06}" for i in range(len(images))]
        self.channels = images.shape[3]
        rows = images.reshape(-1, *images.shape[2:])
        is_bytes = images.dtype == np.uint8
        span, extremes = (None, None) if is_bytes else (span_of(rows), extremes_of(rows))
        self._known = Known(images.shape[1:3], images.dtype.name, span, extremes, not span)

    def known(self, index: int) -> Known:
        return self._known


def _as_labels(array: np.ndarray, count: int) -> tuple[list[str], np.ndarray]:
    """The distinct labels as text, and which of them each sample has."""
    if array.ndim == 2 and array.shape[1] > 1 and np.isin(array, (0, 1)).all():
        if (array.sum(axis=1) != 1).any():
            raise UserError("one-hot rows must mark exactly one class each.")
        array = array.argmax(axis=1)
    if array.shape not in ((count,), (count, 1)):
        raise UserError(f"the shape {array.shape} is not one label for each of {count} images.")
    if array.dtype.kind == "f":
        if not np.isfinite(array).all() or (array % 1).any():
            raise UserError("labels must be whole numbers or names.")
        array = array.astype(np.int64)
    values, codes = np.unique(array.ravel(), return_inverse=True)
    return [v.decode(errors="replace") if isinstance(v, bytes) else str(v) for v in values], codes


IDX = Layout(
    "idx",
    _read_idx,
    ("classification",),
    "IDX files",
    "train-images-idx3-ubyte and train-labels-idx1-ubyte, gzipped or not",
    _has_idx,
    WRITTEN - 1,
)
NPZ = Layout(
    "npz",
    _read_npz,
    ("classification",),
    "NumPy archive",
    "an .npz with x_train, y_train, x_test and y_test",
    _has_npz,
    FOLDERS - 4,
)
