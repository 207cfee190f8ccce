"""Holds a gradient to finite differences of its loss, which catches one that all towers get wrong.

What a model passes through `tf.stop_gradient` is held at its value, as the gradient assumes.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from towers.checking.probes import norm
from towers.checking.report import Comparison
from towers.config.scopes import names_of
from towers.data.feeding.sampler import evenly_spaced
from towers.engine.graph import TowerGraph
from towers.engine.op_search import ancestors, holds
from towers.engine.slicing import Batch
from towers.engine.variables import State
from towers.internals.custom_gradients import DETACHED

TOLERANCE = 0.01  # As a share of the slope that such a direction typically has.
_DIRECTIONS, _MOST_SCOPES = 3, 24
# The most that a weight moves, as a share of its variable's typical value. Small steps cross no
# kink, and large ones rise above the rounding of whatever a model computes in float32.
_STEPS = (1e-6, 1e-5, 1e-4, 1e-3, 1e-2)
_FAINTEST = 0.01  # A variable with a smaller share of the gradient moves as if it had this one.

CAUSE = (
    "The gradient is not that of the loss. Look for a tf.custom_gradient that is wrong, or for an "
    "op without a gradient, such as tf.numpy_function. If that is meant, as in gradient reversal, "
    "write it with tf.stop_gradient, or give --finite_differences false."
)


class Slopes:
    """`graph` has one tower in training mode. Close it when done."""

    def __init__(
        self, graph: TowerGraph, state: State, batch: Batch, progress: float, turn: int
    ) -> None:
        self._graph, self._state, tower = graph, state, graph.towers[0]
        own = graph.plan.stage.each_turn[turn]
        self._trained = [
            n for n, s in graph.variables.specs.items() if s.trainable and own.trains(n)
        ]
        with graph.on_tower(0):
            means = [
                tf.math.divide_no_nan(
                    *(tf.reduce_sum(x[name]) for x in (tower.sums, tower.weights))
                )
                for name in names_of(own.loss) or graph.loss_names
            ]
            self._loss = tf.add_n(means + tower.penalties)
        ours = set(graph.graph.get_collection(DETACHED))
        stops = {x for x in ancestors([self._loss]) - ours if x.op.type == "StopGradient"}
        behind = ancestors([self._loss], stops)
        self.stops_in_a_loop = any(
            holds(x.op, lambda node: node.op == "StopGradient")
            for x in behind
            if x.op.type.endswith(("If", "While", "Call", "Case"))
        )
        self._session = graph.plan.placement.session(graph.graph)
        self.close = self._session.close
        self._feed = {tensor: batch[name] for name, tensor in graph.inputs.items()}
        self._feed |= {graph.indices: batch["index"], graph.progress: progress}
        self._feed[graph.positions] = np.arange(len(batch["index"]))
        self._feed |= {
            x: np.asarray(state[n], x.dtype.as_numpy_dtype) for n, x in tower.values.items()
        }
        held = list(stops & behind)
        self._feed |= zip(held, self._session.run(held, self._feed) if held else (), strict=True)

    def compare(self, gradients: State) -> Comparison:
        plan = self._graph.plan
        result = Comparison(
            stage=plan.stage.name,
            case="slopes",
            batch_size=plan.stage.batch_size,
            errors={},
            precision=plan.precision,
            tolerance=TOLERANCE,
        )
        if self.stops_in_a_loop:
            result.notes.append(
                _UNCHECKED.format(plan.stage.name, "a cond or a loop stops gradients")
            )
            return result
        floor = _FAINTEST * math.hypot(*map(norm, gradients.values()))
        # So each variable has an equal share in a slope, however small its gradient is.
        self._scales = {
            n: 1 / max(norm(gradients.get(n, np.zeros(1))), floor) for n in self._trained
        }
        self._unit = min(self._typical(name) / scale for name, scale in self._scales.items())
        self._signs = functools.cache(self._drawn)
        steps, slopes = _STEPS[0 if plan.precision == "float64" else 2 :], []
        claimed = np.array([self._claimed(gradients, k, self._trained) for k in range(_DIRECTIONS)])
        for step in steps:
            slopes.append(
                np.array([self._slope(k, self._trained, step) for k in range(_DIRECTIONS)])
            )
            if (error := self._error(slopes[-1], claimed, self._trained)) <= TOLERANCE:
                result.errors = {"the slope": error}
                return result
        # Only two steps that agree with each other can speak against the gradient.
        gaps = [self._error(a, b, self._trained) for a, b in itertools.pairwise(slopes)]
        best = int(np.argmin(gaps))
        if (
            not (error := self._error(slopes[best], claimed, self._trained))
            > TOLERANCE + 4 * gaps[best]
        ):
            result.notes.append(_UNCHECKED.format(plan.stage.name, "its loss is too rough"))
            return result
        result.errors = {"the slope": error} | self._by_scope(gradients, steps[best])
        result.causes.append(CAUSE)
        return result

    def _by_scope(self, gradients: State, step: float) -> dict[str, float]:
        members = defaultdict(list)
        for name in self._trained:
            members[name.rpartition("/")[0] or name].append(name)
        scopes = [list(members)[index] for index in evenly_spaced(len(members), _MOST_SCOPES)]
        return {
            f"the slope along {scope}": self._error(
                self._slope(0, members[scope], step),
                self._claimed(gradients, 0, members[scope]),
                members[scope],
            )
            for scope in scopes
        }

    def _slope(self, direction: int, names: Sequence[str], step: float) -> float:
        values, length, losses = self._graph.towers[0].values, step * self._unit, []
        for way in (length, -length):
            moved = {
                values[n]: self._feed[values[n]] + way * self._scales[n] * self._signs(direction)[n]
                for n in names
            }
            losses.append(float(self._session.run(self._loss, self._feed | moved)))
        return (losses[0] - losses[1]) / (2 * length)

    def _claimed(self, gradients: State, direction: int, names: Sequence[str]) -> float:
        signs, known = self._signs(direction), (name for name in names if name in gradients)
        return sum(
            self._scales[n] * float((gradients[n] * signs[n]).sum(dtype=float)) for n in known
        )

    def _error(
        self, one: np.ndarray | float, other: np.ndarray | float, names: Sequence[str]
    ) -> float:
        error = float(np.sqrt(np.mean(np.square(np.subtract(one, other))) / len(names)))
        return error if math.isfinite(error) else math.inf

    def _typical(self, name: str) -> float:
        return norm(value := self._state[name]) / math.sqrt(value.size or 1) or 1.0

    def _drawn(self, direction: int) -> State:
        rng, shapes = (
            np.random.default_rng(direction),
            {n: self._state[n].shape for n in self._trained},
        )
        return {
            n: np.asarray(2 * rng.integers(0, 2, shape, np.int8) - 1) for n, shape in shapes.items()
        }


_UNCHECKED = "The gradient of stage {} was not held to finite differences, since {}."
