"""Writes a data set of any layout as sharded TFRecords, on local threads or on Apache Beam."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from towers.data.io import storage
from towers.data.io.images import encode_png, opened
from towers.data.io.options import Reading
from towers.data.io.tfrecord import write_record
from towers.data.io.threads import in_threads
from towers.data.io.tiff import encode_tiff
from towers.data.layouts import open_dataset, records
from towers.data.scan.stored import StoredSource
from towers.data.source import IGNORE_INDEX, NO_LABEL, Dataset, Sample, Source
from towers.errors import UserError, needing_extra

_FORMATS = {b"\x89P": "PNG", b"\xff\xd8": "JPEG"}
_PREFIXES = {"train": "train", "val": "validation", "test": "test"}


@dataclass(frozen=True)
class _Shard:
    name: str
    split: str
    indices: list[int]


Runner = Callable[[Callable[[_Shard], None], Sequence[_Shard]], None]


def prepare(
    data_dir: str | os.PathLike[str],
    output_dir: str | os.PathLike[str],
    *,
    kind: str | None = None,
    shard_size: int = 256,
    runner: str | None = None,
    beam_args: Sequence[str] = (),
    reading: Reading | None = None,
) -> dict[str, Any]:
    """Writes the records into a new or empty folder, and returns their manifest.

    `kind` is guessed from the layout when left out. `runner` names a Beam runner, which also
    gets `beam_args`; without it, local threads write the same records.
    """
    data_dir, output = os.path.expanduser(data_dir), os.path.expanduser(output_dir)
    if shard_size < 1:
        raise UserError(f"A shard must hold at least one sample, not {shard_size}.")
    if beam_args and not runner:
        raise UserError(f"Unknown options: {' '.join(beam_args)}. Beam's options need --runner.")
    run = _beam_runner(runner, beam_args) if runner else _run_on_threads
    _check_output(data_dir, output)
    # With good_only, MVTec's published split is written as it is.
    reading = replace(reading or Reading(), good_only=True)
    dataset = open_dataset(data_dir, kind, reading=reading)
    shards = _plan(dataset, shard_size)
    manifest = {
        "version": records.MANIFEST_VERSION,
        "kind": dataset.findings and dataset.findings.kind,
        "layout": dataset.layout,
        "class_names": list(dataset.class_names),
        "kind_names": list(dataset.kind_names),
        "palette": [list(colour) for colour in dataset.palette],
        "notes": list(dataset.notes),
        "samples": {split: len(source) for split, source in dataset.splits.items()},
        "shards": {shard.name: len(shard.indices) for shard in shards},
    }

    # The manifest is staged first and named last. Until then, readers refuse the folder.
    names = [*(shard.name for shard in shards), records.MANIFEST]
    try:
        storage.make_folder(output)
        with storage.open_file(_staged(output, records.MANIFEST), "wb") as file:
            file.write(json.dumps(manifest, indent=2).encode())
        run(partial(_write_shard, dataset, output), shards)
        for name in names:
            storage.rename(_staged(output, name), os.path.join(output, name))
    except BaseException as error:
        for name in names:
            for path in (os.path.join(output, name), _staged(output, name)):
                with suppress(OSError, UserError):
                    storage.remove(path)
        if isinstance(error, OSError):
            raise UserError(f"Cannot write to {output}: {error}. Choose another folder.") from error
        raise
    return manifest


def _check_output(data_dir: str, output: str) -> None:
    if storage.exists(output) and (not storage.is_folder(output) or storage.children(output)):
        raise UserError(f"{output} exists, and is never overwritten. Choose a new output folder.")
    inner, outer = (p if storage.is_url(p) else os.path.realpath(p) for p in (output, data_dir))
    if inner.startswith(os.path.join(outer, "")):
        raise UserError(
            f"{output} is inside the data, and would be read with it. Put it elsewhere."
        )


def _staged(output: str, name: str) -> str:
    """Shards are hidden while they are written, so that no `train-*` pattern finds half of one."""
    hide = "" if name == records.MANIFEST else "."
    return os.path.join(output, f"{hide}{records.UNFINISHED}{name}")


def _plan(dataset: Dataset, shard_size: int) -> list[_Shard]:
    """Shuffled, because programs that stream records expect every shard to mix the classes."""
    shards = []
    for split, source in dataset.splits.items():
        count = math.ceil(len(source) / shard_size)
        order = np.random.default_rng(0).permutation(len(source))
        for number, part in enumerate(np.array_split(order, count)):
            name = f"{_PREFIXES[split]}-{number:05}-of-{count:05}"
            shards.append(_Shard(name, split, part.tolist()))
    return shards


def _write_shard(dataset: Dataset, output: str, shard: _Shard) -> None:
    source = dataset.splits[shard.split]
    with storage.open_file(_staged(output, shard.name), "wb") as file:
        for index in shard.indices:
            write_record(file, _features(source, index, dataset))


def _features(source: Source, index: int, dataset: Dataset) -> Mapping[str, bytes | str | int]:
    sample = source.get(index)
    image = _portable_bytes(source, index) or _encoded(sample["image"])
    height, width, channels = sample["image"].shape
    features: dict[str, bytes | str | int] = {
        records.IMAGE: image,
        records.FILENAME: source.names[index],
        "image/format": _FORMATS.get(image[:2], "TIFF"),
        "image/colorspace": "RGB" if channels == 3 else "GRAY",
        "image/height": height,
        "image/width": width,
        "image/channels": channels,
    }
    if source.groups[index] != source.names[index]:
        features[records.GROUP] = source.groups[index]
    if (label := int(source.labels[index])) != NO_LABEL:
        features[records.LABEL] = label + 1
        features[records.SYNSET] = features[records.TEXT] = dataset.class_names[label]
    if "mask" in sample:
        features[records.MASK] = encode_png(_marks(sample, len(dataset.kind_names)))
    if (kind := source.known(index).kind) >= 0:
        features[records.KIND] = dataset.kind_names[kind]
    return features


def _encoded(image: np.ndarray) -> bytes:
    return encode_png(image) if image.dtype in (np.uint8, np.uint16) else encode_tiff(image)


def _marks(sample: Sample, kinds: int) -> np.ndarray:
    """A defect's pixels hold its kind from 1 on, or the next number if that is not known."""
    marks = sample["mask"]
    if "kind_mask" in sample:
        marks = np.where(sample["kind_mask"], sample["kind_mask"], marks * np.uint8(kinds + 1))
    return np.where(sample.get("ignored", False), np.uint8(IGNORE_INDEX), marks)


def _portable_bytes(source: Source, index: int) -> bytes | None:
    """The image's own file, if every decoder reads it alike: no EXIF turn, CMYK or alpha."""
    if not isinstance(source, StoredSource):
        return None
    data = source.encoded_image(index)
    if not data.startswith(tuple(_FORMATS)):
        return None
    with opened(data) as (_, header):
        plain = header.format in ("JPEG", "PNG") and header.mode in ("L", "RGB")
    return data if plain and header.orientation == 1 else None


def _run_on_threads(write: Callable[[_Shard], None], shards: Sequence[_Shard]) -> None:
    with closing(in_threads(write, shards, chunk=1)) as results:
        for result in results:
            if isinstance(result, UserError):
                raise result


def _beam_runner(runner: str, beam_args: Sequence[str]) -> Runner:
    with needing_extra("beam", "--runner"):
        import apache_beam as beam
        from apache_beam.options.pipeline_options import PipelineOptions
    try:
        pipeline = beam.Pipeline(options=PipelineOptions([f"--runner={runner}", *beam_args]))
    except ValueError as error:
        raise UserError(f"Beam refused its options: {error}") from error

    def run(write: Callable[[_Shard], None], shards: Sequence[_Shard]) -> None:
        with pipeline:
            _ = pipeline | beam.Create(shards) | "WriteShards" >> beam.Map(write)

    return run
