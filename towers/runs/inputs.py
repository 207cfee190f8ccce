"""Opens a run's data, in whichever form it was given, and records what later commands need."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from towers.config.settings import Settings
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
from towers.data.io.options import Reading
from towers.data.io.pixels import PixelScale
from towers.data.layouts import Remembered, data_name, open_dataset
from towers.data.scan.sizes import image_sizes, usual_sizes
from towers.data.source import (
    IGNORE_INDEX,
    NO_KIND,
    NO_LABEL,
    Dataset,
    Sample,
    Source,
    lacking_masks,
)
from towers.data.splits.drawing import fingerprint
from towers.data.splits.pooling import pooled
from towers.data.splits.unlabelled import set_apart
from towers.errors import UserError
from towers.internals.console import log
from towers.model import Model
from towers.runs.facts import Conventions, DataFacts, Spec
from towers.tasks import Task, task_of

_SURVEYED = 24  # Samples whose sizes and channels stand for the whole data.


def is_path(data: Any) -> bool:
    return isinstance(data, str | os.PathLike)


def name_of(data: Any, data_dir: str | None) -> str:
    """Returns the name that `read_data` will give it."""
    if data is None:
        return data_name(os.path.expanduser(data_dir)) if data_dir else "synthetic"
    return data.name if isinstance(data, Dataset) else "arrays"


def reading_of(model: Model, settings: Settings, known: DataFacts | None) -> Reading:
    """How to read files for this model, and for the run whose facts are `known`."""
    reading = dataclasses.replace(settings.reading, good_only=model.learns_from_good_only)
    if known is None:
        return reading
    return dataclasses.replace(
        reading,
        kinds=tuple(known.kind_names),
        binary_masks=known.conventions.binary_masks,
        stored_white=known.conventions.stored_white,
    )


def read_data(
    model: Model,
    data_dir: str | None,
    data: Any = None,
    val_data: Any = None,
    *,
    classes: Sequence[str] = (),
    reading: Reading,
    manifest: Remembered | None = None,
) -> Dataset:
    """Returns the data with the splits that it comes with. `classes` and `manifest` are a run's."""
    kind = task_of(model).kind
    dataset = model.read_data(data_dir) if data is None else data
    if dataset is None and not kind:
        raise UserError(
            f"No built-in reader suits the task of {type(model).__name__}. Give it a read_data "
            "method, or pass arrays to towers.train."
        )
    if dataset is None and data_dir is not None:
        dataset = open_dataset(data_dir, kind, classes, reading, manifest)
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
    dataset = set_apart(dataset) if task_of(model).takes_unlabelled else dataset
    return dataclasses.replace(dataset, reading=reading)


def preparation(
    task: Task,
    image_shape: Sequence[int] | None,
    spatial: Collection[str] = (),
    scale: float | None = None,
    roi: Roi | None = None,
) -> Callable[[Sample], Sample]:
    """Returns what brings a sample to the input. `spatial` arrays are resized with its image."""

    def prepare(sample: Sample) -> Sample:
        if image_shape is None:
            return sample
        image = with_channels(np.atleast_3d(sample["image"]), image_shape[2])
        whole = image_shape[0], image_shape[1]
        size = covered_size(image.shape[:2], whole, scale)
        sample = task.prepare(sample | {"image": image}, size)
        others = [name for name in spatial if name in sample and sample[name].shape[:2] != size]
        sample = sample | {name: resize_by_role(name, sample[name], size) for name in others}
        for name in (name for name in DEFECT_EXTRAS if name in spatial and name not in sample):
            sample[name] = np.zeros(size, np.uint8)  # Other data than the run's may lack them.
            sample |= {"kind": np.array(NO_KIND, np.int64)} if name == "kind_mask" else {}
        if scale is not None:
            sample |= {n: mirror_to(sample[n], whole) for n in spatial_names(sample)}
            sample[PADDING] = np.ones(whole, np.uint8)
            sample[PADDING][: size[0], : size[1]] = 0
        return sample if roi is None else blanked(sample, roi.outside_of(size, whole))

    return prepare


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
    task, pixels = task_of(model), dataset.pixel_scale or PixelScale()
    example = Loader(source, preparation(task, image_shape, spatial, scale)).example
    return DataFacts(
        name=dataset.name,
        synthetic=dataset.synthetic,
        from_python=from_python,
        fingerprint=fingerprint(dataset),
        unlabelled=fingerprint(Dataset(train=dataset.unlabelled)) if dataset.unlabelled else "",
        class_names=list(dataset.class_names),
        kind_names=list(dataset.kind_names),
        value_range=pixels.value_range,
        takes_bytes=pixels.takes_bytes,
        usable=known.usable if known else None,
        conventions=known.conventions if known else Conventions(),
        palette=list(dataset.palette),
        inputs={name: Spec(v.dtype.name, v.shape) for name, v in example.items()},
        picture_size=(height, width) if image_shape else None,
        picture_sizes=usual_sizes(image_sizes(source)) if image_shape and task.maps else None,
    )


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
    if dataset.unlabelled:
        log.info(f"  unlabelled: {len(dataset.unlabelled)} samples")
    for note in dataset.notes:
        log.info(f"  {note}")


def _count_classes(source: Source) -> int:
    if source.labels.max() > NO_LABEL or "mask" not in source.get(0):
        return int(source.labels.max()) + 1
    masks = (source.get(index)["mask"] for index in range(len(source)))
    return max(int(mask[mask != IGNORE_INDEX].max(initial=0)) for mask in masks) + 1
