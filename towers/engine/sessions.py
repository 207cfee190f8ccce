"""Sessions over the graphs: NumPy batches in, a training step or predictions out."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Self, TypeVar

import numpy as np
import tensorflow as tf

from towers.convolution.dft import SPECTRA
from towers.engine.feature_store import Cropped, FeatureStore, joined, picture_keys
from towers.engine.graph import Plan, TowerGraph
from towers.engine.readings import NORMS, Readings
from towers.engine.slicing import Batch
from towers.engine.train_graph import TrainGraph, TurnOps
from towers.engine.variables import AVERAGE, OPTIMIZER, State, initial_values
from towers.errors import UserError

Graph = TypeVar("Graph", bound=TowerGraph)


@dataclass(frozen=True)
class StepResult:
    losses: dict[str, float]  # Means over the global batch; "loss" is the one trained on.
    gradient_norm: float
    applied: bool  # False if the step was skipped for a value that is not finite.
    stop: bool  # Whether any host asked to stop.
    tensors: dict[str, Any]  # What was asked for by name.
    overflowed: bool = False  # It was skipped only because float16's loss scale was too large.


def evaluation_weights(state: Mapping[str, np.ndarray]) -> State:
    """The model's variables, averaged where a stage kept an average."""
    return {
        name: state.get(AVERAGE + name, value)
        for name, value in state.items()
        if not name.startswith((AVERAGE, OPTIMIZER))
    }


def completed(state: Mapping[str, np.ndarray], graph: TowerGraph) -> State:
    """`state`, with initial values for the model's variables that it lacks."""
    if set(graph.model_variables) <= set(state):
        return dict(state)
    # All are drawn, so that no value depends on which of the others were given.
    specs = [graph.variables.specs[name] for name in graph.model_variables]
    return initial_values(specs, graph.plan.seed) | dict(state)


class _Engine(Generic[Graph]):
    def __init__(self, plan: Plan, build: Callable[[Plan], Graph]) -> None:
        with contextlib.ExitStack() as stack:
            stack.enter_context(plan.placement.gpu_arithmetic())
            self.graph = build(plan)
            self.session = plan.placement.session(self.graph.graph)
            stack.callback(self.session.close)
            self.resources = stack.pop_all()
        self.close = self.resources.close
        self._positions = plan.slicing.positions().astype(np.int32)
        self._fixed: dict[tf.Tensor, np.ndarray] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _load(self, state: Mapping[str, np.ndarray], changing: Collection[str] = ()) -> None:
        """Also computes, once, the spectra of the kernels that no step changes."""
        graph = self.graph
        graph.variables.load(self.session, state)
        self._fixed = {}  # Frees the old ones first.
        fixed = graph.variables.values(set(graph.model_variables) - set(changing))
        pairs = graph.graph.get_collection(SPECTRA)  # Also those inside a cond or a loop.
        spectra = [made for kernel, made in pairs if made.graph is graph.graph and kernel in fixed]
        self._fixed = dict(zip(spectra, self.session.run(spectra), strict=True))

    def _feeds(self, batch: Batch, progress: float) -> list[dict[tf.Tensor, Any]]:
        """One dictionary a pass."""
        graph, rows = self.graph, sum(self.graph.plan.slicing.tower_sizes)
        feeds = [
            {tensor: batch[name][start : start + rows] for name, tensor in graph.inputs.items()}
            | {graph.progress: progress, graph.positions: self._positions[start : start + rows]}
            | self._fixed
            for start in range(0, len(batch["real"]), rows)
        ]
        if store := graph.plan.features:
            for feed in feeds:
                for call in range(len(graph.towers[0].context.frozen_calls)):
                    feed |= self._frozen(store, call, feed)
        return feeds

    def _frozen(
        self, store: FeatureStore, call: int, feed: dict[tf.Tensor, Any]
    ) -> dict[tf.Tensor, np.ndarray]:
        """The results of that call on every tower. The towers compute those that are not stored."""
        graph, sizes = self.graph, self.graph.plan.slicing.tower_sizes
        calls = [tower.context.frozen_calls[call] for tower in graph.towers]
        batch = {name: feed[tensor] for name, tensor in graph.inputs.items()}
        keys = iter(picture_keys(batch, f"{call} {graph.plan.precision}"))
        owned = [list(itertools.islice(keys, size)) for size in sizes]
        maps: dict[bytes, Any] = {}
        missing: dict[int, list[int]] = defaultdict(list)
        for tower, own in enumerate(owned):
            for row, key in enumerate(own):
                if key not in maps and maps.setdefault(key, store.get(key)) is None:
                    missing[tower].append(row)
        # Without the run options, since hosts do this unequally often and must stay in step.
        computed = self.session.run(
            {tower: calls[tower].results for tower in missing},
            feed | {calls[tower].rows: rows for tower, rows in missing.items()},
        )
        for tower, rows in missing.items():
            for row, *results in zip(rows, *computed[tower], strict=True):
                maps[key := owned[tower][row]] = list(map(Cropped.of, results))
                store.offer(key, maps[key])
        return {
            tensor: joined([maps[key][place] for key in own], tensor)
            for each, own in zip(calls, owned, strict=True)
            for place, tensor in enumerate(each.results)
        }

    def _run(self, fetches: Any, feed: Mapping[tf.Tensor, Any], metadata: Any = None) -> Any:
        options = self.graph.plan.placement.run_options(trace=metadata is not None)
        return self.session.run(fetches, feed, options, metadata)

    def _gather(
        self, run: Callable[..., Any], per_tower: Sequence[Any], batch: Batch, progress: float
    ) -> Any:
        """Run one structure of tensors a tower over all passes, and join their rows."""
        parts = [part for feed in self._feeds(batch, progress) for part in run(per_tower, feed)]
        return tf.nest.map_structure(lambda *rows: np.concatenate(rows), *parts)


class TrainEngine(_Engine[TrainGraph]):
    """Trains one stage, starting from `state`; variables that it lacks are initialised."""

    def __init__(self, plan: Plan, state: Mapping[str, np.ndarray]) -> None:
        super().__init__(plan, TrainGraph)
        self._changing = self.graph.written
        self._state = self._starting_state(completed(state, self.graph))
        frozen = evaluation_weights(self._state)
        changing = {name: self._state.pop(name) for name in self._changing}
        zeros = {
            name: np.zeros(spec.shape, spec.dtype.as_numpy_dtype)
            for name, spec in self.graph.variables.specs.items()
            if name not in self._state and name not in changing
        }
        self._load(zeros | frozen | changing, self._changing)

    def state(self, home: int = 0) -> State:
        """All that a checkpoint holds. What this stage does not change is as it was given."""
        return self._state | self.graph.variables.read(self.session, self._changing, home)

    def step(
        self,
        batch: Batch,
        rate: float,
        progress: float = 0.0,
        *,
        stop: bool = False,
        reused: Sequence[np.ndarray] = (),
        reads: Collection[str] = (),
        only_turn: int | None = None,
    ) -> StepResult:
        """Take one step on this host's rows. `reused` is what `reusables` gave for them."""
        graph, feeds, row = self.graph, self._feeds(batch, progress), 0
        for feed in feeds:
            for tower, size in zip(graph.towers, graph.plan.slicing.tower_sizes, strict=True):
                for tensor, values in zip(tower.context.reusables, reused, strict=False):
                    feed[tensor] = values[row : row + size]
                row += size
        reading = Readings(graph, reads)
        feeds[-1] |= {graph.rate: rate, graph.stop: stop, graph.measures_updates: NORMS in reads}
        turns = graph.turns if only_turn is None else [graph.turns[only_turn]]
        reports, norms, finite, stops, overflows = zip(
            *(self._take_turn(turn, feeds, reading) for turn in turns), strict=True
        )
        losses = {name: float(value) for report in reports for name, value in report.items()}
        losses["loss"] = float(sum(report["loss"] for report in reports))
        tensors = reading.finished(self.session, batch["real"] > 0)
        overflowed = any(overflows) and all(np.logical_or(finite, overflows))
        return StepResult(losses, math.hypot(*norms), all(finite), any(stops), tensors, overflowed)

    def _take_turn(
        self, turn: TurnOps, feeds: list[dict[tf.Tensor, Any]], reading: Readings
    ) -> Any:
        totals = {}
        if self.graph.total_weights and turn.pass_weights[0]:
            passes = [self._run(turn.pass_weights, feed)[0] for feed in feeds]
            totals = {self.graph.total_weights[n]: sum(p[n] for p in passes) for n in passes[0]}
        for feed in feeds[:-1]:
            reading.add(self._run((reading.of_pass(), turn.accumulate_op), feed | totals)[0])
        results = (turn.report, turn.gradient_norm, turn.finite, turn.stops, turn.overflowed)
        fetches = (results, reading.of_last_pass(turn), turn.train_op)
        results, read, _ = self._run(fetches, feeds[-1] | totals, reading.trace)
        reading.add(read, turn)
        return results

    def reusables(self, batch: Batch) -> list[np.ndarray]:
        """The values of what the model marked with `context.reusable`."""
        fetches = [tower.context.reusables for tower in self.graph.towers]
        # Without the run options, since hosts call this unequally often and must stay in step.
        return list(self._gather(self.session.run, fetches, batch, progress=0.0))

    def _starting_state(self, state: State) -> State:
        plan, specs = self.graph.plan, self.graph.variables.specs
        if f"{OPTIMIZER}{plan.stage.name}/updates" not in state:
            # A stage takes over the weights that earlier stages were evaluated with.
            for name in self.graph.reached:
                state[name] = state.pop(AVERAGE + name, state[name])
        for name in self._changing:
            if name not in state:
                spec = specs[name]
                first = (
                    state[name[len(AVERAGE) :]] if name.startswith(AVERAGE) else spec.initializer
                )
                state[name] = np.full(spec.shape, first, spec.dtype.as_numpy_dtype)
        return state


class PredictEngine(_Engine[TowerGraph]):
    """The model in evaluation mode, on every tower."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan, lambda plan: TowerGraph(plan, training=False))

    def load(self, state: Mapping[str, np.ndarray]) -> None:
        weights = evaluation_weights(state)
        if missing := [name for name in self.graph.model_variables if name not in weights]:
            raise UserError(
                f"The model asks for {missing[0]}, which the checkpoint lacks. Has its code "
                "changed since training, or does it make that variable only in evaluation?"
            )
        self._load(weights)

    def predict_only(self, batch: Batch, names: Collection[str]) -> dict[str, np.ndarray]:
        fetches = [{name: tower.predictions[name] for name in names} for tower in self.graph.towers]
        return dict(self._gather(self._run, fetches, batch, progress=1.0))

    def predict(self, batch: Batch, losses: bool = True) -> dict[str, dict[str, np.ndarray]]:
        """For each of this host's rows: "predictions", and each loss's "sums" and "weights"."""
        names = ("predictions", "sums", "weights") if losses else ("predictions",)
        fetches = [{name: getattr(tower, name) for name in names} for tower in self.graph.towers]
        return dict(self._gather(self._run, fetches, batch, progress=1.0))
