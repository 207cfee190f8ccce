"""Fetches, with a training step, what was asked for by name."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np
import tensorflow as tf

from towers.config.fields import refuse_unknown
from towers.engine.train_graph import TrainGraph, TurnOps

NORMS, SUMMARIES, TRACE = "norms", "summaries", "trace"
GRADIENT, PREDICTION, VARIABLE = "gradient/", "prediction/", "variable/"


class Readings:
    """For one step. A name that this stage has no value for, as a frozen gradient, is left out."""

    def __init__(self, graph: TrainGraph, names: Collection[str]) -> None:
        self._graph, self._names = graph, sorted(names)
        self._found: dict[str, Any] = {}
        self._rows: dict[str, list[np.ndarray]] = {name: [] for name in self._asked(PREDICTION)}
        self._is_first_turn = True
        self.trace = tf.compat.v1.RunMetadata() if TRACE in names else None
        kinds = (NORMS, SUMMARIES, TRACE, GRADIENT, PREDICTION, VARIABLE)
        refuse_unknown((n for n in names if not n.startswith(kinds[3:])), kinds, "name to read")
        refuse_unknown(self._rows, graph.predictions, "prediction to read")
        variables = (*self._asked(GRADIENT), *self._asked(VARIABLE))
        refuse_unknown(variables, graph.model_variables, "variable to read")

    def of_pass(self) -> dict[str, Any]:
        names = self._rows if self._is_first_turn else ()
        return {
            PREDICTION + n: [tower.predictions[n] for tower in self._graph.towers] for n in names
        }

    def of_last_pass(self, turn: TurnOps) -> dict[str, Any]:
        asked = [name for name in self._asked(GRADIENT) if name in turn.gradients]
        fetches = self.of_pass() | {GRADIENT + name: turn.gradients[name] for name in asked}
        if SUMMARIES in self._names and self._is_first_turn and self._graph.summaries:
            fetches[SUMMARIES] = self._graph.summaries
        # The norms always, since TensorFlow optimises the graph anew for each set of fetches.
        return fetches | {NORMS: turn.norms}

    def add(self, values: dict[str, Any], finished: TurnOps | None = None) -> None:
        for name, rows in self._rows.items():
            rows += values.pop(PREDICTION + name, [])
        if finished:
            self._is_first_turn, norms = False, values.pop(NORMS)
            if NORMS in self._names:
                pairs = zip(finished.gradients, map(tuple, norms.T.tolist()), strict=True)
                self._found.setdefault(NORMS, {}).update(pairs)
        self._found |= values

    def finished(self, session: tf.compat.v1.Session, real: np.ndarray) -> dict[str, Any]:
        found = self._found | ({} if self.trace is None else {TRACE: self.trace})
        found |= {
            PREDICTION + name: np.concatenate(rows)[real] for name, rows in self._rows.items()
        }
        if names := self._asked(VARIABLE):
            values = self._graph.variables.read(session, names)
            found |= {VARIABLE + name: value for name, value in values.items()}
        return found

    def _asked(self, kind: str) -> list[str]:
        return [name.removeprefix(kind) for name in self._names if name.startswith(kind)]
