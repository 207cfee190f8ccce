"""Sessions over the graphs: NumPy batches in, a training step or predictions out."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Self, TypeVar

import numpy as np
import tensorflow as tf

from towers.config.scopes import in_scopes
from towers.convolution.dft import SPECTRA
from towers.engine import non_finite
from towers.engine.batch import NO_INDEX
from towers.engine.frozen_features import FrozenFeatures
from towers.engine.graph import Plan, TowerGraph
from towers.engine.readings import NORMS, Readings
from towers.engine.slicing import Batch
from towers.engine.train_graph import TrainGraph, TurnOps
from towers.engine.variables import AVERAGE, OPTIMIZER, State, initial_values
from towers.errors import UserError
from towers.internals.tensorflow_names import find_op

Graph = TypeVar("Graph", bound=TowerGraph)


@dataclass(frozen=True)
class StepResult:
    losses: dict[str, float]  # Means over the global batch; "loss" is the one trained on.
    gradient_norm: float
    applied: bool  # False if the step was skipped for a value that is not finite.
    stop: bool  # Whether any host asked to stop.
    tensors: dict[str, Any]  # What was asked for by name.
    overflowed: bool = False  # It was skipped only because float16's loss scale was too large.
    failure: str = ""  # Why it was skipped otherwise.
    sample_losses: np.ndarray | None = None  # Of the global batch, if the stage keeps them.


class _Taken(NamedTuple):
    """One turn's results."""

    report: Any
    gradient_norm: Any
    finite: Any
    stops: Any
    overflowed: Any
    sample_losses: Any


def evaluation_weights(state: Mapping[str, np.ndarray]) -> State:
    """The model's variables, averaged where a stage kept an average."""
    return {
        name: state.get(AVERAGE + name, value)
        for name, value in state.items()
        if not name.startswith((AVERAGE, OPTIMIZER))
    }


def completed(state: Mapping[str, np.ndarray], graph: TowerGraph) -> State:
    """`state`, with initial values for the model's variables that it lacks."""
    if not (missing := [name for name in graph.model_variables if name not in state]):
        return dict(state)
    scopes = tuple(graph.towers[0].context.pretrained_scopes)
    if unloaded := [name for name in missing if in_scopes(name, scopes)]:
        raise UserError(
            f"{unloaded[0]} and {len(unloaded) - 1} more variables of a backbone have no weights. "
            "Return the backbone's weights() from the model's initial_weights()."
        )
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
        self._frozen = FrozenFeatures(graph, self.session, state, changing)

    def _feeds(self, batch: Batch, progress: float) -> list[dict[tf.Tensor, Any]]:
        """One dictionary a pass."""
        graph, rows = self.graph, sum(self.graph.plan.slicing.tower_sizes)
        arrays = {tensor: batch[name] for name, tensor in graph.inputs.items()}
        arrays[graph.positions] = self._positions
        arrays[graph.indices] = batch.get("index", np.full(len(self._positions), NO_INDEX))
        feeds = [
            {tensor: values[start : start + rows] for tensor, values in arrays.items()}
            | {graph.progress: progress}
            | self._fixed
            for start in range(0, len(batch["real"]), rows)
        ]
        return [feed | self._frozen.feeds(feed) for feed in feeds]

    def _run(self, fetches: Any, feed: Mapping[tf.Tensor, Any], metadata: Any = None) -> Any:
        options = self.graph.plan.placement.run_options(trace=metadata is not None)
        try:
            return self.session.run(fetches, feed, options, metadata)
        except tf.errors.InvalidArgumentError as error:
            find_op(error, self.graph.graph)
            raise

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
        self._has_traced = False
        self.restart(state)

    def restart(self, state: Mapping[str, np.ndarray]) -> None:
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
        taken, failures = zip(
            *(self._take_turn(turn, feeds, reading) for turn in turns), strict=True
        )
        losses = {name: float(value) for each in taken for name, value in each.report.items()}
        losses["loss"] = float(sum(each.report["loss"] for each in taken))
        return StepResult(
            losses,
            math.hypot(*(each.gradient_norm for each in taken)),
            applied=all(each.finite for each in taken),
            stop=any(each.stops for each in taken),
            tensors=reading.finished(self.session, batch["real"] > 0),
            overflowed=any(each.overflowed for each in taken) and not any(failures),
            failure=next(filter(None, failures), ""),
            sample_losses=np.sum([each.sample_losses for each in taken], 0),
        )

    def _take_turn(
        self, turn: TurnOps, feeds: list[dict[tf.Tensor, Any]], reading: Readings
    ) -> tuple[_Taken, str]:
        """Also returns why it failed, if it did."""
        if self.graph.total_weights and turn.pass_weights[0]:
            passes = [self._run(turn.pass_weights, feed)[0] for feed in feeds]
            totals = {self.graph.total_weights[n]: sum(p[n] for p in passes) for n in passes[0]}
            feeds = [feed | totals for feed in feeds]
        for feed in feeds[:-1]:
            reading.add(self._run((reading.of_pass(), turn.accumulate_op), feed)[0])
        results = _Taken(*(getattr(turn, name) for name in _Taken._fields))
        fetches = (results, reading.of_last_pass(turn), turn.train_op)
        taken, read, _ = self._run(fetches, feeds[-1], reading.trace)
        failure = ""
        if not (taken.finite or taken.overflowed):
            failure = non_finite.what_failed(turn, taken.report, read[NORMS][0]) + "."
            # Once, since it takes long. The other hosts would not join in its sums.
            if not self._has_traced and self.graph.plan.placement.host.count == 1:
                self._has_traced = True
                failure += " " + non_finite.origin(self.session, self.graph, turn, feeds)
        reading.add(read, turn)
        return taken, failure.strip()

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

    @property
    def stores_features(self) -> bool:
        return bool(self.graph.plan.features and self.graph.towers[0].context.frozen_calls)

    def predict_only(self, batch: Batch, names: Collection[str]) -> dict[str, np.ndarray]:
        fetches = [{name: tower.predictions[name] for name in names} for tower in self.graph.towers]
        return dict(self._gather(self._run_with_effects, fetches, batch, progress=1.0))

    def predict(self, batch: Batch, losses: bool = True) -> dict[str, dict[str, np.ndarray]]:
        """For each of this host's rows: "predictions", and each loss's "sums" and "weights"."""
        names = ("predictions", "sums", "weights") if losses else ("predictions",)
        fetches = [{name: getattr(tower, name) for name in names} for tower in self.graph.towers]
        run = self._run_with_effects if losses else self._run  # An assert may read the labels.
        return dict(self._gather(run, fetches, batch, progress=1.0))

    def _run_with_effects(self, fetches: Any, feed: Mapping[tf.Tensor, Any]) -> Any:
        return self._run((fetches, self.graph.effects), feed)[0]
