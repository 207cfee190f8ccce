"""Opens a run's data, in whichever form it was given, and records what later commands need."""

from __future__ import annotations

import dataclasses
import hashlib
import math
import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from towers.config.settings import Settings
from towers.data import version_1
from towers.data.adapters.from_python import as_source
from towers.data.adapters.indexed import IndexedSource, has_channels_first
from towers.data.adapters.synthetic import synthetic_dataset
from towers.data.adapters.tf_datasets import Stream
from towers.data.feeding.loader import Loader
from towers.data.feeding.sampler import evenly_spaced
from towers.data.geometry.resizing import (
    Size,
    covered_size,
    mirror_to,
    resize_by_role,
    with_channels,
)
from towers.data.geometry.roi import Roi, blanked
from towers.data.geometry.roles import DEFECT_EXTRAS, PADDING, spatial_names
from towers.data.io.images import decode_pixels
from towers.data.io.options import Reading
from towers.data.io.pixels import PixelScale
from towers.data.layouts import open_dataset
from towers.data.source import (
    IGNORE_INDEX,
    NO_KIND,
    NO_LABEL,
    Dataset,
    Sample,
    Source,
    lacking_masks,
)
from towers.data.splits.drawing import pooled
from towers.errors import UserError
from towers.internals.console import log
from towers.model import Model
from towers.runs.documents import typed
from towers.tasks import Task, task_of
from towers.tasks.defect.guard.limits import Limits

_SURVEYED = 24  # Samples whose sizes and channels stand for the whole data.


@dataclass(frozen=True, kw_only=True)
class DataFacts:
    """What a run keeps of its data, so that it can be used without it."""

    name: str
    synthetic: bool
    from_python: bool  # Given as arrays or objects, so no command can open it again.
    fingerprint: str
    class_names: list[str]
    palette: list[list[int]]
    inputs: dict[str, dict[str, Any]]  # The dtype and shape of each array of a prepared sample.
    kind_names: list[str] = dataclasses.field(default_factory=list)  # Of defects, if several.
    picture_size: list[int] | None = None  # The typical height and width, before resizing.
    value_range: list[float] | None = None  # The values of its files that become 0 and 1.
    takes_bytes: bool = True  # Whether it was trained on 8-bit files.
    stores_split: bool = False  # Runs that began before format version 3 store none.
    usable: Limits | None = None  # What a defect model has learnt of the frames that it can judge.

    def check(self) -> None:
        """For what was read from a file, beyond its types. Raises ValueError or TypeError."""
        for name, spec in self.inputs.items():
            shape = typed(list[int], spec.get("shape"), f"the shape of {name}")
            tf.as_dtype(np.dtype(typed(str, spec.get("dtype"), f"the dtype of {name}")))
            if math.prod(shape) > 2**32 or (name == "image" and (len(shape) != 3 or 0 in shape)):
                raise ValueError(f"{name} cannot have the shape {shape}")
        pairs = [pair for pair in (self.picture_size, self.value_range) if pair is not None]
        if not self.inputs or any(len(pair) != 2 for pair in pairs):
            raise ValueError("it lacks inputs, or half of a pair of numbers")
        if any(len(colour) != 3 or max(colour) > 255 for colour in self.palette):
            raise ValueError("its palette has something other than colours")
        if self.usable:
            self.usable.check()

    @property
    def pixel_scale(self) -> PixelScale:
        low, high = self.value_range or (0, 0)
        return PixelScale((low, high) if self.value_range else None, self.takes_bytes)

    @property
    def checked_scale(self) -> PixelScale | None:
        """What new files are held to. Older runs take any file, as they always have."""
        return self.pixel_scale if self.stores_split else None

    def decode(self, file: bytes) -> np.ndarray:
        """A new image file, on the run's scale."""
        scale = self.checked_scale
        return scale.checked(decode_pixels(file)) if scale else version_1.decode_new_image(file)

    @property
    def image_shape(self) -> tuple[int, int, int] | None:
        return tuple(self.inputs["image"]["shape"]) if "image" in self.inputs else None

    @property
    def spatial(self) -> list[str]:
        return spatial_names({name: self.blank(name) for name in self.inputs})

    def spec(self, name: str) -> tf.TensorSpec:
        return tf.TensorSpec(self.inputs[name]["shape"], np.dtype(self.inputs[name]["dtype"]))

    def blank(self, name: str) -> np.ndarray:
        shape, dtype = self.inputs[name]["shape"], self.inputs[name]["dtype"]
        return np.full(shape, b"", object) if dtype == "object" else np.zeros(shape, dtype)

    def check_fits(self, sample: Sample) -> None:
        """Bytes become [0, 1] on the tower and floats do not, so one cannot stand for the other."""
        for name in set(sample) & set(self.inputs):
            dtype, shape = np.dtype(self.inputs[name]["dtype"]), self.inputs[name]["shape"]
            value = sample[name]
            if name == "image" and self.value_range and not 0 <= value.min() <= value.max() <= 1:
                low, high = self.value_range
                raise UserError(
                    f"The run takes the values {low!r} to {high!r} of its files as 0 to 1, and "
                    "arrays are never rescaled. Pass files, or scale the arrays like that."
                )
            is_rescaled = name == "image" and (value.dtype == np.uint8) != (dtype == np.uint8)
            if is_rescaled or list(value.shape) != shape:
                raise UserError(
                    f"This data's {name!r} is {value.dtype} {list(value.shape)} a sample, but the "
                    f"training data's is {dtype} {shape}. Convert it to that, and pad samples of "
                    "different lengths to one."
                )


def is_path(data: Any) -> bool:
    return isinstance(data, str | os.PathLike)


def reading_of(model: Model, settings: Settings, known: DataFacts | None) -> Reading:
    """How to read files for this model, and for the run whose facts are `known`."""
    reading = dataclasses.replace(settings.reading, good_only=model.learns_from_good_only)
    if known and not known.stores_split:
        return version_1.old_reading(reading)
    return dataclasses.replace(reading, kinds=tuple(known.kind_names) if known else None)


def read_data(
    model: Model,
    data_dir: str | None,
    data: Any = None,
    val_data: Any = None,
    *,
    classes: Sequence[str] = (),
    reading: Reading | None = None,
) -> Dataset:
    """The data with the splits that it comes with. `classes` are those of a trained run."""
    kind = task_of(model).kind
    reading = reading or Reading(good_only=model.learns_from_good_only)
    dataset = model.read_data(data_dir) if data is None else data
    if dataset is None and not kind:
        raise UserError(
            f"No built-in reader suits the task of {type(model).__name__}. Give it a read_data "
            "method, or pass arrays to towers.train."
        )
    if dataset is None and data_dir is not None:
        dataset = open_dataset(data_dir, kind, classes, reading)
    elif dataset is None:
        dataset = synthetic_dataset(kind)
    if not isinstance(dataset, Dataset):
        source = as_source(dataset, may_be_endless=True)
        notes = tuple(source.notes) if isinstance(source, IndexedSource) else ()
        dataset = Dataset(train=source, name="arrays", layout="from Python", notes=notes)
    if is_path(val_data):
        alike = dataclasses.replace(reading, kinds=dataset.kind_names)
        val_data = pooled(open_dataset(val_data, kind, dataset.class_names, alike))
    if val_data is not None:
        dataset = dataclasses.replace(dataset, val=as_source(val_data))
    if not dataset.class_names:
        count = max(map(_count_classes, dataset.splits.values()), default=0)
        count = max(count, 2 * reading.good_only)
        dataset = dataclasses.replace(dataset, class_names=tuple(map(str, range(count))))
    return dataclasses.replace(dataset, reading=reading)


def make_loader(
    source: Source,
    task: Task,
    image_shape: tuple[int, int, int] | None,
    spatial: Collection[str] = (),
    cache_gb: float = 0,
    scale: float | None = None,
    roi: Roi | None = None,
) -> Loader:
    """`spatial` names the arrays that are resized with the image, unless the task does so."""

    def prepare(sample: Sample) -> Sample:
        if image_shape is None:
            return sample
        image = with_channels(np.atleast_3d(sample["image"]), image_shape[2])
        size = covered_size(image.shape[:2], image_shape[:2], scale)
        sample = task.prepare(sample | {"image": image}, size)
        others = [name for name in spatial if name in sample and sample[name].shape[:2] != size]
        sample = sample | {name: resize_by_role(name, sample[name], size) for name in others}
        for name in (name for name in DEFECT_EXTRAS if name in spatial and name not in sample):
            sample[name] = np.zeros(size, np.uint8)  # Other data than the run's may lack them.
            sample |= {"kind": np.array(NO_KIND, np.int64)} if name == "kind_mask" else {}
        if scale is not None:
            sample |= {n: mirror_to(sample[n], image_shape[:2]) for n in spatial_names(sample)}
            sample[PADDING] = np.ones(image_shape[:2], np.uint8)
            sample[PADDING][: size[0], : size[1]] = 0
        return sample if roi is None else blanked(sample, roi.outside_of(size, image_shape[:2]))

    return Loader(source, prepare, cache_gb * 2**30)


def survey(
    dataset: Dataset,
    model: Model,
    size: Size | None,
    from_python: bool,
    known: DataFacts | None = None,
    scale: float | None = None,
) -> DataFacts:
    """`known` are the facts of a run that is resumed, whose arrays keep their sizes."""
    source, image_shape = dataset.train, None
    first = {name: np.asarray(values) for name, values in source.get(0).items()}
    if "image" in first:
        picks = evenly_spaced(len(source), _SURVEYED)
        shapes = np.array([np.atleast_3d(source.get(i)["image"]).shape for i in picks])
        height, width = (int(side) for side in np.median(shapes[:, :2], axis=0))
        channels = source.channels or int(shapes[:, 2].max())
        image_shape = (*(size or model.image_size((height, width))), channels)
        if has_channels_first(first["image"].shape) and not known:
            raise UserError(
                f"The images would have {channels} channels, since those come last. If they come "
                "first, as in PyTorch, pass np.moveaxis(images, 1, 3). If they are that flat, pass "
                "np.swapaxes(images, 1, 2)."
            )
    spatial = known.spatial if known else spatial_names(first)
    example = make_loader(source, task_of(model), image_shape, spatial, scale=scale).example
    pixels = dataset.pixel_scale or PixelScale()
    return DataFacts(
        name=dataset.name,
        synthetic=dataset.synthetic,
        from_python=from_python,
        fingerprint=fingerprint(dataset),
        class_names=list(dataset.class_names),
        kind_names=list(dataset.kind_names),
        value_range=list(pixels.value_range) if pixels.value_range else None,
        takes_bytes=pixels.takes_bytes,
        stores_split=known.stores_split if known else True,
        usable=known.usable if known else None,
        palette=[list(colour) for colour in dataset.palette],
        inputs={k: {"dtype": v.dtype.name, "shape": list(v.shape)} for k, v in example.items()},
        picture_size=[height, width] if image_shape else None,
    )


def fingerprint(dataset: Dataset) -> str:
    """Differs if a sample, its label or its split does; the data's path plays no part."""
    digest = hashlib.sha256()
    for split, source in dataset.splits.items():
        if isinstance(source, Stream):  # Its head may be another each time.
            continue
        for index, (name, label) in enumerate(
            zip(source.names, source.labels.tolist(), strict=True)
        ):
            digest.update(ascii((split, name, label, source.content_key(index))).encode())
    return digest.hexdigest()[:16]


def announce(dataset: Dataset) -> None:
    if dataset.synthetic:
        log.info("Data: synthetic, since no --data_dir was given.")
    else:
        reason = f", since {dataset.findings.reason}" if dataset.findings else ""
        log.info(f"Data: {dataset.name}, layout: {dataset.layout}{reason}.")
    for split, source in dataset.splits.items():
        counts = np.bincount(source.labels[source.labels >= 0], minlength=len(dataset.class_names))
        classes = ", ".join(f"{n} {c}" for n, c in zip(counts, dataset.class_names, strict=False))
        if lacking := lacking_masks(source).sum():
            classes += f"; {lacking} without a mask"
        numbered = all(name.isdigit() for name in dataset.class_names)
        listed = counts.any() and len(counts) <= 10 and not numbered
        is_head = isinstance(source, Stream) and not source.is_whole
        size = f"{'a stream, whose head has ' * is_head}{len(source)} samples"
        log.info(f"  {split}: {size}" + (f" ({classes})" if listed else ""))
    for note in dataset.notes:
        log.info(f"  {note}")


def _count_classes(source: Source) -> int:
    if source.labels.max() > NO_LABEL or "mask" not in source.get(0):
        return int(source.labels.max()) + 1
    masks = (source.get(index)["mask"] for index in range(len(source)))
    return max(int(mask[mask != IGNORE_INDEX].max(initial=0)) for mask in masks) + 1
