"""Ties a checkpoint to the computation that made it, by the model's outputs for made-up inputs.

They are always computed on one CPU tower in float32. So other hardware or a harmless edit of the
code gives the same, and another layer or activation does not.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Collection

import numpy as np
import tensorflow as tf

from towers.config.scopes import names_of
from towers.engine.graph import TowerGraph
from towers.engine.placement import ONCE
from towers.engine.sessions import completed, evaluation_weights
from towers.engine.variables import State
from towers.errors import UserError
from towers.internals.console import log
from towers.runs.checkpoints import Metadata
from towers.runs.job import Job
from towers.runs.sketches import Sketches, differing, made_up_batch, sketch, steady, widened
from towers.stage import Stage
from towers.tasks.base import Tensors

_PREDICTION, _LOSS = "the prediction ", "the loss "
_WIDE = " for wider inputs"


class Probe:
    """Of the stage that `marker` is in."""

    def __init__(self, job: Job, marker: Metadata) -> None:
        self._job, self._marker = job, marker
        self._graph = functools.cache(self._built)

    def take(self, state: State) -> Sketches:
        """For a checkpoint, whose saving it must never prevent."""
        found: Sketches = {}
        for training in (False, True):
            try:
                found |= self.outputs(state, training)
            except Exception as error:  # The model's own code may refuse what is made up.
                reason = str(error).strip().partition("\n")[0]
                log.warning(f"A later change of the model's code may go unnoticed: {reason}")
        return found

    def outputs(self, state: State, training: bool) -> Sketches:
        """The losses of training, or else the predictions that the task uses."""
        graph, task = self._graph(training), self._job.task
        tower = graph.towers[0]
        if training:
            fetches = {_LOSS + name: tower.sums[name] for name in graph.loss_names}
        else:
            used = (*task.predictions, *task.maps) or tower.predictions
            fetches = {
                _PREDICTION + name: rows
                for name, rows in tower.predictions.items()
                if name in used and rows.dtype.is_floating
            }
        with graph.plan.placement.session(graph.graph) as session:
            # A variable that is new gets its first value: it counts only if it changes an output.
            graph.variables.load(session, completed(evaluation_weights(state), graph))
            found = _sketched(session, graph, fetches, 0.5 if training else 1.0, wide=False)
            if not training and widened(graph.plan.inputs):
                with contextlib.suppress(tf.errors.OpError):
                    wide = _sketched(session, graph, fetches, 1.0, wide=True)
                    found |= {name + _WIDE: one for name, one in wide.items()}
        return found

    def _built(self, training: bool) -> TowerGraph:
        stage = self._job.stages[self._marker.stage]
        stage = dataclasses.replace(stage, batch_size=2 if training else 1)  # 2, for batch norm.
        plan = dataclasses.replace(
            self._job.plan(stage, training, self._marker),
            placement=ONCE,
            accumulate=1,
            precision="float32",
            xla=False,
        )
        graph = TowerGraph(plan, training)
        if training:
            graph.finish()
        return graph


def _sketched(
    session: tf.compat.v1.Session, graph: TowerGraph, fetches: Tensors, progress: float, wide: bool
) -> Sketches:
    plan, size = graph.plan, graph.plan.stage.batch_size
    batch = made_up_batch(plan.inputs, size, plan.num_classes, wide)
    batch |= {"key": np.arange(size), "real": np.ones(size)}
    feeds = {tensor: batch[name] for name, tensor in graph.inputs.items()}
    feeds |= {graph.progress: progress, graph.positions: np.arange(size)}
    runs = (session.run(fetches, feeds) for _ in range(2 if graph.random_ops() else 1))
    sketches = [{name: sketch(rows) for name, rows in run.items()} for run in runs]
    return steady(sketches[0], sketches[-1])


def refuse_other_code(job: Job, marker: Metadata, state: State, resumed: Collection[Stage]) -> None:
    """Predictions must always be what they were, and so must the losses of `resumed` stages."""
    then = {name: one for name, one in marker.probe.items() if name.startswith(_PREDICTION)}
    probe = Probe(job, marker)
    changed = differing(then, probe.outputs(state, training=False)) if then else []
    turns = [names_of(turn.loss) for stage in resumed for turn in stage.each_turn]
    losses = {
        name: one
        for name, one in marker.probe.items()
        if name.startswith(_LOSS) and any(not own or name[len(_LOSS) :] in own for own in turns)
    }
    changed += differing(losses, probe.outputs(state, training=True)) if losses else []
    if changed:
        raise changed_code(job, changed)


def changed_code(job: Job, changed: Collection[str]) -> UserError:
    return UserError(
        f"The code of {job.settings.model} no longer computes what {job.folder.path} was trained "
        f"with. These have changed: {', '.join(changed)}. Restore the code, or name a copy of the "
        "old one with --model. To train the new code, use another --model_dir; --init_from "
        "carries the weights over."
    )
