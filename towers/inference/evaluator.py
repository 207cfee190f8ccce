"""Runs a model over every sample of a split, once, and gathers what its task measures."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np

from towers.config.scopes import names_of
from towers.data.feeding.loader import Loader
from towers.data.feeding.windows import whole_sample
from towers.data.source import KIND_NAME, Sample, Source
from towers.engine.graph import TowerGraph
from towers.engine.hosts import gather_arrays
from towers.engine.sessions import PredictEngine
from towers.errors import UserError
from towers.inference.framing import Framing, rows_of, run_pictures, stacked
from towers.internals.plain import plain
from towers.tasks.base import Metrics, Task


@dataclass(frozen=True)
class Evaluation:
    records: dict[str, np.ndarray]  # The task's, in the order of the samples.
    means: dict[str, float]  # Of the model's losses and metrics.
    examples: dict[int, tuple[Sample, Sample]]  # Input and prediction, by sample index.
    # The task's summed records, each with a row for every host or fold.
    totals: dict[str, np.ndarray] = field(default_factory=dict)

    def figures(self, task: Task, calibration: Metrics, class_names: Sequence[str]) -> Metrics:
        summary = task.summarize(self.records | self.totals, calibration, class_names)
        figures = {
            "samples": len(self.records["index"]),
            **{
                k: v if isinstance(v, np.ndarray) and v.ndim else plain(v)
                for k, v in summary.items()
            },
        }
        # A model's own metric never replaces the task's figure of the same name.
        return figures | {f"model_{k}" if k in figures else k: v for k, v in self.means.items()}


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


def evaluate_source(
    engine: PredictEngine, task: Task, loader: Loader, framing: Framing, keep: Collection[int] = ()
) -> Evaluation:
    """`keep` names samples to return whole, as far as this host handles them."""
    plan, graph = engine.graph.plan, engine.graph
    check_predictions(graph, task)
    parts, examples, totals = [], {}, dict[str, np.ndarray]()
    for results in run_pictures(engine, task, loader, framing):
        batch, predictions = results.batch, results.predictions
        part = {"index": batch["index"], **task.measure(batch, predictions)}
        for name in graph.averaged:
            part[f"mean/{name}"] = np.stack([results.sums[name], results.weights[name]], 1)
        pictures = []
        for row, index in enumerate(batch["index"].tolist()):
            prediction = rows_of(predictions, row)
            if index in keep:
                examples[index] = results.telling_tile or (rows_of(batch, row), prediction)
            if task.maps:
                pictures.append(_measure_picture(task, loader.source, index, prediction, framing))
                for name in task.summed:
                    totals[name] = totals.get(name, 0) + pictures[-1].pop(name)[None]
        parts.append(part | (stacked(pictures) if pictures else {}))

    if task.summed:
        totals = _join(gather_arrays(plan.placement, totals))
    joined = _join(gather_arrays(plan.placement, _join(parts)))
    records = rows_of(joined, np.argsort(joined["index"]))
    if task.defect_columns:
        known = map(loader.source.known, records["index"].tolist())
        records[KIND_NAME] = np.array([one.kind_name for one in known])
    means, own = {}, {}
    for name in graph.averaged:
        sums, weights = records.pop(f"mean/{name}").T.astype(np.float64)
        means[name] = float(sums.sum() / weights.sum()) if weights.sum() else 0.0
        own[name] = sums / np.where(weights == 0, 1, weights)
    each = (names_of(turn.loss) or graph.loss_names for turn in plan.stage.each_turn)
    trained = dict.fromkeys(name for names in each for name in names)
    loss = sum(means[name] for name in trained)
    records.setdefault("loss", sum((own[name] for name in trained), np.zeros(len(joined["index"]))))
    metrics = {name: mean for name, mean in means.items() if name not in graph.loss_names}
    return Evaluation(records, {"loss": loss, **metrics}, examples, totals)


def _measure_picture(
    task: Task, source: Source, index: int, prediction: Sample, framing: Framing
) -> Sample:
    """The picture is read again, since a batch of originals may not fit in memory."""
    sample = whole_sample(source, index)
    size = sample["image"].shape[:2]
    outside = framing.roi.outside_of(size, size) if framing.roi else None
    return task.measure_picture(sample, prediction, outside)


def _join(parts: Sequence[Sample]) -> Sample:
    parts = [part for part in parts if part]
    return {name: np.concatenate([p[name] for p in parts]) for name in (parts[0] if parts else ())}
