"""Runs a model over every sample of a split, once, and gathers what its task measures."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np

from towers.config.scopes import names_of
from towers.data.feeding.sampler import evenly_spaced
from towers.data.feeding.windows import whole_sample
from towers.data.geometry.roi import Roi
from towers.data.rows import concatenated, rows_of, stacked
from towers.data.source import KIND_NAME, Sample, Source
from towers.engine.hosts import gather_arrays
from towers.errors import UserError
from towers.inference.predictor import Predictor
from towers.internals.plain import plain
from towers.tasks.base import Metrics, Task
from towers.tasks.scores import VERDICTS

_SAMPLED_SCORES = 300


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

    def sampled_scores(
        self, task: Task, calibration: Metrics, class_names: Sequence[str]
    ) -> dict[str, list[float]]:
        """A few hundred that are spread like all, by verdict, for a server to show drift by."""
        if not (task.maps and (judged := task.judged(self.records, calibration, class_names))):
            return {}
        kept = np.argsort(judged.scores)[evenly_spaced(len(judged.scores), _SAMPLED_SCORES)]
        scores, verdicts = judged.scores[kept], judged.verdicts[kept]
        return {name: scores[verdicts == name].tolist() for name in VERDICTS}


def evaluate_source(predictor: Predictor, source: Source, keep: Collection[int] = ()) -> Evaluation:
    """`keep` names samples to return whole, as far as this host handles them."""
    task, graph, plan = predictor.task, predictor.engine.graph, predictor.engine.graph.plan
    parts, examples, totals = [], {}, dict[str, np.ndarray]()
    for results in predictor.run(source, losses=True):
        batch, predictions = results.batch, results.predictions
        part = {"index": batch["index"], **task.measure(batch, predictions)}
        for name in graph.averaged:
            part[f"mean/{name}"] = np.stack(
                [results.losses[k][name] for k in ("sums", "weights")], 1
            )
        pictures = []
        for row, index in enumerate(batch["index"].tolist()):
            prediction = rows_of(predictions, row)
            if index in keep:
                examples[index] = results.telling_tile or (rows_of(batch, row), prediction)
            if task.maps:
                pictures.append(
                    _measure_picture(task, source, index, prediction, predictor.job.roi)
                )
                for name in task.summed:
                    totals[name] = totals.get(name, 0) + pictures[-1].pop(name)[None]
        parts.append(part | (stacked(pictures) if pictures else {}))

    if task.summed:
        totals = concatenated(gather_arrays(plan.placement, totals))
    joined = concatenated(gather_arrays(plan.placement, concatenated(parts)))
    records = rows_of(joined, np.argsort(joined["index"]))
    if task.defect_columns:
        known = map(source.known, records["index"].tolist())
        records[KIND_NAME] = np.array([one.kind_name for one in known])
    means, own = {}, {}
    for name in graph.averaged:
        sums, weights = records.pop(f"mean/{name}").T.astype(np.float64)
        means[name] = float(sums.sum() / weights.sum()) if weights.sum() else 0.0
        own[name] = sums / np.where(weights == 0, 1, weights)
    each = (names_of(turn.loss) or graph.loss_names for turn in plan.stage.each_turn)
    # One may be left out here, such as a loss between two views of a sample.
    trained = dict.fromkeys(name for names in each for name in names if name in means)
    if not trained and graph.loss_names:
        raise UserError(
            f"In evaluation, tower() returns no loss of stage {plan.stage.name}. Add one."
        )
    loss = sum(means[name] for name in trained)
    records.setdefault("loss", sum((own[name] for name in trained), np.zeros(len(joined["index"]))))
    metrics = {name: mean for name, mean in means.items() if name not in graph.loss_names}
    return Evaluation(records, {"loss": loss, **metrics}, examples, totals)


def _measure_picture(
    task: Task, source: Source, index: int, prediction: Sample, roi: Roi | None
) -> Sample:
    """The picture is read again, since a batch of originals may not fit in memory."""
    sample = whole_sample(source, index)
    size = sample["image"].shape[:2]
    outside = roi.outside_of(size, size) if roi else None
    return task.measure_picture(sample, prediction, outside)
