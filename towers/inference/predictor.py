"""Takes a run's samples through its framing, with the network on the towers."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import tensorflow as tf

from towers.data.feeding.loader import Loader
from towers.data.feeding.pipeline import EvaluationBatches, prefetched
from towers.data.feeding.sampler import mix
from towers.data.feeding.windows import whole_sample
from towers.data.geometry.frames import FRAME
from towers.data.geometry.resizing import mirror_to
from towers.data.geometry.roi import blanked
from towers.data.geometry.roles import spatial_names
from towers.data.geometry.tile_ops import Tiles
from towers.data.geometry.tiles import Tiling, window_of
from towers.data.rows import rows_of, stacked
from towers.data.source import Sample, Source
from towers.data.splits.held_out import PART
from towers.engine.graph import TowerGraph
from towers.engine.sessions import PredictEngine
from towers.errors import UserError
from towers.inference.framing import Framing
from towers.inference.graph_function import PICTURES, GraphFunction
from towers.runs.job import Job
from towers.runs.sketches import made_up_batch
from towers.tasks.base import Metrics, Task, Tensors
from towers.tasks.defect.guard.limits import CAUSE

TARGETS = {"label", "mask", "has_mask", "kind", "kind_mask", "ignored", "padding", PART}


@dataclass(frozen=True)
class Results:
    """Holds some samples, with a row each. A picture that was cut into tiles comes alone."""

    batch: Sample
    predictions: Sample
    losses: dict[str, Sample]  # The "sums" and "weights" of each loss and metric, if asked for.
    telling_tile: tuple[Sample, Sample] | None = None  # Its input and prediction, to be drawn.


def predictor_for(
    job: Job, engine: PredictEngine, calibration: Metrics, outputs: bool = False
) -> Predictor:
    """With `outputs`, the predictions are those of an export, beside the model's own."""
    check_predictions(engine.graph, job.task)
    return (_ByTiles if job.settings.tile else Predictor)(job, engine, calibration, outputs)


class Predictor:
    """For a task with maps, the framing prepares each picture. Any other task does that itself."""

    def __init__(
        self, job: Job, engine: PredictEngine, calibration: Metrics, outputs: bool
    ) -> None:
        self.job, self.engine, self.task = job, engine, job.task
        self._framing, self._gives_outputs = Framing(job, calibration), outputs
        self._before = GraphFunction(self._start, engine.resources)
        self._after = GraphFunction(self._finish, engine.resources)
        self._prepare, self._blanks = job.preparation(), job.facts.blanks()

    def run(self, source: Source, losses: bool = False) -> Iterator[Results]:
        """Yields this host's samples in order. Without `losses`, missing inputs are blank."""
        loader = Loader(source, lambda sample: self._prepared(sample, losses))
        self.job.facts.check_fits(loader.example)
        batches = EvaluationBatches(loader, self.engine.graph.plan.slicing)
        with contextlib.closing(prefetched(batches, range(len(batches)))) as stream:
            for batch in stream:
                results, real = self.engine.predict(batch, losses), batch["real"] > 0
                if real.any():
                    batch, results = rows_of(batch, real), _rows_of_each(results, real)
                    found = results.pop("predictions")
                    found |= {name: batch[name] for name in (FRAME, CAUSE) if self.task.maps}
                    needs_graph = self.task.maps or self._gives_outputs
                    yield Results(batch, self._after(found) if needs_graph else found, results)

    def refuse_further_inputs(self, sample: Sample, given: str) -> None:
        """An array that `sample` lacks may be a target. It is an input if predictions follow it."""
        if not (further := sorted(set(self._blanks) - TARGETS - set(sample))):
            return
        rows, found = len(self.engine.graph.plan.slicing.positions()), []
        batch = stacked([self._prepare(self._blanks | sample)] * rows)
        if "image" in batch:  # A black one would hide a factor.
            batch |= made_up_batch({"image": self.job.facts.inputs["image"].tensor}, rows, 0)
        batch |= {"key": np.zeros(rows, np.int64), "real": np.ones(rows, np.float32)}
        for value in (0, 1):
            for name in further:
                batch[name][...] = b"x" * value if batch[name].dtype == object else value
            found.append(self.engine.predict(batch, losses=False)["predictions"])
        for name, values in found[0].items():
            if not np.allclose(values, found[1][name], equal_nan=True):
                raise UserError(
                    f"The prediction {name!r} depends on {further}, which {given} do not hold. "
                    "Give towers.predict a dictionary of all the model's inputs."
                )

    def _prepared(self, sample: Sample, losses: bool) -> Sample:
        if not self.task.maps:
            return self._prepare(sample if losses else self._blanks | sample)
        others = self._others(sample, losses)
        # The two ways of resizing may round a pixel apart, and training has features of its own.
        own = {"image": others["image"]} if losses and self.engine.stores_features else {}
        return others | rows_of(self._seen(sample), 0) | own

    def _others(self, sample: Sample, losses: bool) -> Sample:
        """Prepares the targets and any further inputs, as training does."""
        if losses:
            return self._prepare(sample)
        return (
            self._blanks
            if set(sample) <= {"image", *TARGETS}
            else self._prepare(self._blanks | sample)
        )

    def _seen(self, sample: Sample) -> Sample:
        return self._before({PICTURES: self.job.facts.checked_picture(sample["image"])[None]})

    def _start(self, given: Tensors) -> Tensors:
        seen = self._framing.before(*self._framing.place(given[PICTURES]), self._framing.roi())
        return {name: rows for name, rows in seen.items() if name in (*self._blanks, FRAME, CAUSE)}

    def _finish(self, predictions: Tensors) -> Tensors:
        found = self._framing.after(predictions, self._framing.roi())
        return self._framing.outputs(found, set(predictions)) if self._gives_outputs else found


class _ByTiles(Predictor):
    """Every host scores every picture, so that all stay in step. The chief reports them."""

    def __init__(
        self, job: Job, engine: PredictEngine, calibration: Metrics, outputs: bool
    ) -> None:
        super().__init__(job, engine, calibration, outputs)
        self._tiles = Tiles(job.facts.image_size)
        self._cut = GraphFunction(
            self._cutting, engine.resources, job.facts.inputs["image"].shape[2]
        )

    def run(self, source: Source, losses: bool = False) -> Iterator[Results]:
        for index, name in enumerate(source.names):
            results = self._picture(whole_sample(source, index), name, losses)
            if self.engine.graph.plan.slicing.host == 0:
                yield replace(results, batch=results.batch | {"index": np.array([index])})

    def _picture(self, sample: Sample, name: str, losses: bool) -> Results:
        tiling, roi = Tiling(sample["image"].shape[:2], self._tiles.size), self.job.roi
        corners, inspected, seen = tiling.corners(), set(tiling.corners(roi)), self._seen(sample)
        if not (numbers := [n for n, corner in enumerate(corners) if corner in inspected]):
            raise UserError(f"No pixel of {name} lies inside the --roi mask. Widen the mask.")

        def others(number: int) -> Sample:
            return self._others(window_of(sample, corners[number], tiling.tile, roi), losses)

        tiles, totals, best, telling = dict[str, np.ndarray](), [], (-1, -np.inf), None
        for number, tile, results in self._each_tile(seen["image"], numbers, others, losses):
            found = results.pop("predictions") | {"seen": np.ones((), np.float32)}
            for key in {"score", "seen", *self.task.maps} & set(found):
                if key not in tiles:
                    tiles[key] = np.zeros((len(corners), *found[key].shape), found[key].dtype)
                tiles[key][number] = found[key]
            totals.append(results)
            if (rank := (int(tile["label"]), float(found["score"]))) > best:
                best, telling = rank, (tile, found)
        return Results(
            stacked([self._targets(sample, tiling)]) if losses else {},
            self._after(tiles | {FRAME: seen[FRAME], CAUSE: seen[CAUSE]}),
            tf.nest.map_structure(lambda *each: np.sum(each, 0)[None], *totals),
            telling,
        )

    def _each_tile(
        self, picture: np.ndarray, numbers: list[int], others: Callable[[int], Sample], losses: bool
    ) -> Iterator[tuple[int, Sample, dict[str, Sample]]]:
        slicing = self.engine.graph.plan.slicing
        rows = np.arange(len(slicing.positions()))
        # Hosts may hold unequally many rows, but must run equally often.
        step = len(rows) if slicing.hosts == 1 else slicing.devices
        for first in range(0, len(numbers), step):
            real = rows < min(step, len(numbers) - first)
            places = first + rows * real
            chosen = np.array([numbers[place] for place in places], np.int32)
            batch = stacked([others(number) for number in chosen])
            batch |= self._cut({PICTURES: picture, "numbers": chosen})
            batch |= {"key": mix(places, 0), "real": real.astype(np.float32)}
            results = self.engine.predict(batch, losses)
            for row in rows[real].tolist():
                yield chosen[row], rows_of(batch, row), _rows_of_each(results, row)

    def _targets(self, sample: Sample, tiling: Tiling) -> Sample:
        """Returns the picture's targets, over the extent of its joined maps."""
        sample, roi = self.task.prepare(sample, tiling.picture), self.job.roi
        sample |= {name: mirror_to(sample[name], tiling.padded) for name in spatial_names(sample)}
        return blanked(sample, roi.outside_of(tiling.picture, tiling.padded)) if roi else sample

    def _cutting(self, given: Tensors) -> Tensors:
        return {"image": self._tiles.cut(given[PICTURES], given["numbers"], self._framing.roi())[0]}

    def _finish(self, predictions: Tensors) -> Tensors:
        tiles = {name: rows for name, rows in predictions.items() if name not in (FRAME, CAUSE)}
        joined = self._tiles.join(tiles, tf.cast(predictions[FRAME][0, :2], tf.int32))
        return super()._finish({**joined, FRAME: predictions[FRAME], CAUSE: predictions[CAUSE]})


def check_predictions(graph: TowerGraph, task: Task) -> None:
    predictions, classes = graph.predictions, graph.plan.num_classes
    if missing := [name for name in task.predictions if name not in predictions]:
        raise UserError(
            f"The {task.kind or type(task).__name__} task needs the predictions {missing}. Return "
            "them in Outputs(predictions=...), or set task = towers.Task() to report only losses "
            "and metrics."
        )
    # Checked before any step: on a GPU, a label beyond the logits gives NaN and no error.
    if "logits" in task.predictions and predictions["logits"][-1] < classes:
        raise UserError(
            f"The logits have {predictions['logits'][-1]} columns, but the data has {classes} "
            "classes. Give them context.num_classes columns."
        )


def _rows_of_each(results: Mapping[str, Sample], rows: np.ndarray | int) -> dict[str, Sample]:
    return {name: rows_of(arrays, rows) for name, arrays in results.items()}
