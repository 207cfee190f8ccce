"""Runs a model over whole pictures, and tells where each one's maps lie."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from towers.data.feeding.loader import Loader
from towers.data.feeding.pipeline import EvaluationBatches, prefetched
from towers.data.feeding.sampler import mix
from towers.data.feeding.windows import whole_sample
from towers.data.geometry.frames import FRAME, Frame
from towers.data.geometry.resizing import Size, covered_size, mirror_to, with_channels
from towers.data.geometry.roi import Roi, blanked
from towers.data.geometry.roles import spatial_names
from towers.data.geometry.tiles import JoinedMap, Tiling, window_of
from towers.data.source import Sample, Source
from towers.engine.sessions import PredictEngine
from towers.errors import UserError
from towers.inference.guarding import OnFrames, finding_causes
from towers.tasks.base import Task
from towers.tasks.defect.guard.limits import CAUSE, Limits


@dataclass(frozen=True)
class Framing:
    """How a run brings a picture to its model's input. By default, it is stretched over it."""

    scale: float | None = None
    tile: Size | None = None
    roi: Roi | None = None
    limits: Limits | None = None  # Of the pictures that a defect model can judge.

    def placed(self, task: Task, prediction: Sample, frame: Frame) -> Sample:
        """With its frame, and with maps that are 0 outside the region of interest."""
        names = [name for name in task.maps if name in prediction]
        cleared = {n: self.roi.cleared(prediction[n], frame) for n in names} if self.roi else {}
        return prediction | cleared | {FRAME: frame.as_array()}


@dataclass(frozen=True)
class Results:
    """For some pictures, with a row each. A picture that was cut into tiles comes alone."""

    batch: Sample
    predictions: Sample
    sums: Sample  # Of each loss and metric, as are the weights.
    weights: Sample
    telling_tile: tuple[Sample, Sample] | None = None  # Its input and prediction, to be drawn.


def run_pictures(
    engine: PredictEngine, task: Task, loader: Loader, framing: Framing
) -> Iterator[Results]:
    """This host's pictures, in order. If the task has maps, its predictions have a frame.

    With limits, they also say why a picture is not usable.
    """
    if not task.maps:
        yield from _batches(engine, loader)
        return
    with contextlib.ExitStack() as stack:
        like, limits = loader.example["image"], framing.limits
        causes = stack.enter_context(finding_causes(limits, framing.roi, like)) if limits else None
        yield from (_tiled if framing.tile else _framed)(engine, task, loader, framing, causes)


def rows_of(arrays: Mapping[str, np.ndarray], rows: np.ndarray | slice | int) -> Sample:
    return {name: values[rows] for name, values in arrays.items()}


def stacked(samples: Sequence[Mapping[str, np.ndarray]]) -> Sample:
    return {name: np.stack([sample[name] for sample in samples]) for name in samples[0]}


def _batches(engine: PredictEngine, loader: Loader) -> Iterator[Results]:
    batches = EvaluationBatches(loader, engine.graph.plan.slicing)
    with contextlib.closing(prefetched(batches, range(len(batches)))) as stream:
        for batch in stream:
            results, real = engine.predict(batch), batch["real"] > 0
            if real.any():
                part = {name: rows_of(arrays, real) for name, arrays in results.items()}
                yield Results(
                    rows_of(batch, real), part["predictions"], part["sums"], part["weights"]
                )


class _Measured(Source):
    """Notes each picture's own size as it is read."""

    def __init__(self, source: Source) -> None:
        super().__init__(source.labels, source.names)
        self._source, self.sizes = source, dict[int, Size]()

    def get(self, index: int) -> Sample:
        sample = self._source.get(index)
        self.sizes[index] = np.shape(sample["image"])[:2]
        return sample


def _framed(
    engine: PredictEngine, task: Task, loader: Loader, framing: Framing, causes: OnFrames | None
) -> Iterator[Results]:
    source, input_size = _Measured(loader.source), loader.example["image"].shape[:2]
    for results in _batches(engine, loader.on(source)):
        placed, covered = [], []
        for row, index in enumerate(results.batch["index"].tolist()):
            size = source.sizes[index]
            covered.append(covered_size(size, input_size, framing.scale))
            frame = Frame.on_input(size, covered[-1], input_size)
            placed.append(framing.placed(task, rows_of(results.predictions, row), frame))
        found = {CAUSE: causes(results.batch["image"], covered)} if causes else {}
        yield Results(results.batch, stacked(placed) | found, results.sums, results.weights)


class _Tiles(Source):
    def __init__(self, sample: Sample, name: str, tiling: Tiling, roi: Roi | None) -> None:
        self.corners = tiling.corners(roi)
        if not self.corners:
            raise UserError(f"No pixel of {name} lies inside the --roi mask. Widen the mask.")
        super().__init__([0] * len(self.corners), [name] * len(self.corners))
        self._sample, self._tile, self._roi = sample, tiling.tile, roi

    def get(self, index: int) -> Sample:
        return window_of(self._sample, self.corners[index], self._tile, self._roi)


def _tiled(
    engine: PredictEngine, task: Task, loader: Loader, framing: Framing, causes: OnFrames | None
) -> Iterator[Results]:
    """Every host scores every picture, so that all stay in step. The chief reports them."""
    assert framing.tile
    for index, name in enumerate(loader.source.names):
        sample = whole_sample(loader.source, index)
        tiling = Tiling(sample["image"].shape[:2], framing.tile)
        tiles = _Tiles(sample, name, tiling, framing.roi)
        maps: dict[str, JoinedMap] = {}
        scores, sums, weights, telling, best = [], [], [], None, (-1, -np.inf)
        each = _each_tile(engine, loader.on(tiles))
        for corner, (tile, results) in zip(tiles.corners, each, strict=True):
            found = results["predictions"]
            for key in (key for key in task.maps if key in found):
                maps[key] = maps.get(key) or JoinedMap(tiling, found[key].shape)
                maps[key].add(corner, found[key])
            scores.append(found["score"])
            sums.append(results["sums"])
            weights.append(results["weights"])
            if (rank := (int(tile["label"]), float(found["score"]))) > best:
                best, telling = rank, (tile, found)
        if engine.graph.plan.slicing.host == 0:
            joined = {"score": np.max(scores), **{key: each.cells for key, each in maps.items()}}
            if causes:
                image = with_channels(sample["image"], loader.example["image"].shape[2])
                joined[CAUSE] = causes(image[None], [tiling.picture])[0]
            yield Results(
                stacked([_whole(task, sample, tiling, framing.roi) | {"index": np.array(index)}]),
                stacked([framing.placed(task, joined, tiling.frame)]),
                _added(sums),
                _added(weights),
                telling,
            )


def _each_tile(engine: PredictEngine, tiles: Loader) -> Iterator[tuple[Sample, dict[str, Sample]]]:
    slicing, count = engine.graph.plan.slicing, len(tiles.source)
    rows = np.arange(len(slicing.positions()))
    # Hosts may hold unequally many rows, but must run equally often.
    step = len(rows) if slicing.hosts == 1 else slicing.devices
    for first in range(0, count, step):
        real = rows < min(step, count - first)
        indices = first + rows * real
        batch = tiles.take(indices) | {"key": mix(indices, 0), "real": real.astype(np.float32)}
        results = engine.predict(batch)
        for row in rows[real].tolist():
            yield rows_of(batch, row), {k: rows_of(part, row) for k, part in results.items()}


def _whole(task: Task, sample: Sample, tiling: Tiling, roi: Roi | None) -> Sample:
    """The picture's targets, over the extent of its joined maps."""
    sample = task.prepare(sample, tiling.picture)
    sample |= {name: mirror_to(sample[name], tiling.padded) for name in spatial_names(sample)}
    return sample if roi is None else blanked(sample, roi.outside_of(tiling.picture, tiling.padded))


def _added(parts: Sequence[Sample]) -> Sample:
    return {name: values.sum(axis=0, keepdims=True) for name, values in stacked(parts).items()}
