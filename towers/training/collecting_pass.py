"""The trainer of a stage without gradients: it sums or gathers predictions, and fits at the end."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection

import numpy as np

from towers.config.fields import refuse_unknown
from towers.config.scopes import names_of
from towers.data.feeding.loader import Loader
from towers.data.feeding.pipeline import EvaluationBatches, prefetched
from towers.data.rows import concatenated
from towers.data.source import Sample
from towers.engine.graph import Plan
from towers.engine.hosts import gather_arrays
from towers.engine.sessions import PredictEngine, StepResult, completed, evaluation_weights
from towers.engine.variables import AVERAGE, OPTIMIZER, State
from towers.errors import UserError
from towers.stage import Collect
from towers.training.trainer import Trainer


class CollectingPass(Trainer):
    """Rows are joined in the samples' order, so no tower count can change what `fit` gets."""

    def __init__(
        self, plan: Plan, collect: Collect, loader: Loader, state: State, steps: range
    ) -> None:
        super().__init__(prefetched(EvaluationBatches(loader, plan.slicing), steps))
        self._engine, self._collect, self._left = PredictEngine(plan), collect, len(steps)
        self._sums, self._gathers = names_of(collect.sums), names_of(collect.gathers)
        graph, self._scope = self._engine.graph, f"{OPTIMIZER}{plan.stage.name}/"
        refuse_unknown((*self._sums, *self._gathers), graph.predictions, "prediction to collect")
        self.changes = list(filter(plan.stage.trains, graph.model_variables))
        self._state = completed(state, graph)
        self._parts: dict[str, list[np.ndarray]] = defaultdict(list)
        for name in (*self._sums, *self._gathers):
            if self._scope + name in self._state:
                self._parts[name].append(self._state.pop(self._scope + name))
        self._engine.load(self._state)

    def _take(
        self, batch: Sample, rate: float, progress: float, stop: bool, reads: Collection[str]
    ) -> StepResult:
        names = [name for name in self._engine.graph.predictions if f"prediction/{name}" in reads]
        predictions = self._engine.predict_only(batch, [*names, *self._sums, *self._gathers])
        real = batch["real"] > 0
        mine = {f"rows/{name}": predictions[name][real] for name in (*self._sums, *self._gathers)}
        mine |= {"index": batch["index"][real], "stop": np.array([stop])}
        joined = concatenated(gather_arrays(self._engine.graph.plan.placement, mine))
        order = np.argsort(joined["index"])
        for name in self._gathers:
            self._parts[name].append(joined[f"rows/{name}"][order])
        for name in self._sums:
            total = joined[f"rows/{name}"][order].sum(axis=0, dtype=np.float64, keepdims=True)
            self._parts[name] = [sum(self._parts[name], total)]
        self._left -= 1
        if not self._left:
            self._fit()
        read = {f"prediction/{name}": rows for name, rows in predictions.items()}
        tensors = {name: read[name][real] for name in reads if name in read}
        return StepResult({}, 0.0, True, bool(joined["stop"].any()), tensors)

    def state(self) -> State:
        so_far = {self._scope + name: np.concatenate(rows) for name, rows in self._parts.items()}
        return self._state | so_far

    def close(self) -> None:
        super().close()
        self._engine.close()

    def _fit(self) -> None:
        collected = {name: self._parts.pop(name)[0][0] for name in self._sums}
        collected |= {name: np.concatenate(self._parts.pop(name)) for name in self._gathers}
        fitted = self._collect.fit(collected, evaluation_weights(self._state))
        refuse_unknown(fitted, self.changes, "variable for this stage to fit")
        for name, value in fitted.items():
            old, new = self._state[name], np.asarray(value, self._state[name].dtype)
            if new.shape != old.shape or not np.isfinite(new).all():
                raise UserError(
                    f"The stage's fit must give {name} as finite values of shape {old.shape}. It "
                    f"gave {np.isfinite(new).sum()} finite values, in the shape {new.shape}."
                )
            self._state[name] = new
            self._state.pop(AVERAGE + name, None)
