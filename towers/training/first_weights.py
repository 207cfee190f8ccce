"""The weights that a new run is given: the model's own, and those of `--init_from`."""

from __future__ import annotations

import dataclasses
import functools
from collections import Counter
from collections.abc import Collection, Iterator, Mapping

import numpy as np

from towers.config.scopes import bare, in_scopes, names_of
from towers.config.settings import Settings
from towers.data.io.problems import some
from towers.data.source import Source
from towers.data.splits.drawing import TRAINED
from towers.engine.graph import TowerGraph
from towers.engine.op_search import ancestors
from towers.engine.placement import Placement
from towers.engine.sessions import evaluation_weights
from towers.engine.variables import State, VariableSpec
from towers.errors import UserError
from towers.internals.console import log
from towers.runs.folder import RunFolder
from towers.runs.job import Job


def first_weights(job: Job, source: Source) -> tuple[State, list[str]]:
    """Also returns the stages that come trained. Every other variable is drawn later."""
    settings, model, state, inherited = job.settings, _Variables(job), State(), []
    if weights := job.model.initial_weights():
        origin = job.model.options.get("pretrained") or "the model's initial_weights()"
        model.refuse_strays(weights, origin)
        state |= model.fitting(weights, origin, every_stage=False)
    if settings.init_from and _would_leak(job, source, RunFolder.existing(settings.init_from)):
        log.info(
            f"{settings.init_from} has trained on some of these pictures, which its weights could "
            "not judge as new. So this run takes its options, and learns afresh."
        )
    elif settings.init_from:
        other, other_state = RunFolder.existing(settings.init_from).checkpoints.load(best=True)
        offered = evaluation_weights(other_state)
        state |= (
            loaded := model.fitting(_chosen(offered, settings.init_scopes), settings.init_from)
        )
        inherited = [
            name
            for name, record in other.stages.items()
            if name in job.stages
            and not record.stale
            and all(v in loaded for v in offered if job.stages[name].trains(v))
        ]
    if state:
        model.refuse_random_frozen(state)
    return state, inherited


class _Variables:
    """A stage may have variables of its own. Each graph takes time, so none is built unasked."""

    def __init__(self, job: Job) -> None:
        self._job, self._graph = job, functools.cache(self._built)
        self._asked: list[TowerGraph] = []

    def refuse_strays(self, weights: Mapping[str, np.ndarray], origin: str) -> None:
        specs = self._specs(weights)
        if strays := [name for name in weights if name not in specs]:
            raise UserError(
                f"No variable takes these weights from {origin}: {some(strays)}. Rename them or "
                f"leave them out. The model has {_by_scope(specs)}."
            )

    def fitting(
        self, weights: Mapping[str, np.ndarray], origin: str, every_stage: bool = True
    ) -> State:
        """The weights that this model has a variable for, of the same name and shape."""
        specs = self._specs(None if every_stage else weights)
        fitting = {
            name: np.asarray(value, specs[name].dtype.as_numpy_dtype)
            for name, value in weights.items()
            if name in specs and np.shape(value) == specs[name].shape
        }
        if not fitting:
            raise UserError(
                f"No weight from {origin} fits this model by name and shape. It offers "
                f"{_by_scope(weights)}; the model has {_by_scope(specs)}."
            )
        log.info(f"Loaded from {origin}: {_by_scope(fitting)}.")
        if misfits := [name for name in weights if name in specs and name not in fitting]:
            log.info(f"  Not loaded, for their shapes: {', '.join(misfits)}.")
        if fresh := [name for name in specs if name not in fitting]:
            log.info(f"  Newly initialised: {_by_scope(fresh)}.")
        return fitting

    def refuse_random_frozen(self, given: Collection[str]) -> None:
        stages = self._job.stages.values()
        for graph in self._asked:
            tower, stage = graph.towers[0], graph.plan.stage
            losses = {n for t in stage.each_turn for n in names_of(t.loss) or graph.loss_names}
            used = ancestors(tower.sums[name] for name in losses & set(tower.sums))
            if random := [
                name
                for name, value in tower.values.items()
                if value in used and name not in given and graph.variables.specs[name].trainable
                if not any(each.trains(name) for each in stages)
            ]:
                raise UserError(
                    f"No weights were loaded for {some(random)}, and no stage trains them, so they "
                    "would stay random. Load them, or add them to a stage's scopes. If they are "
                    "meant to be random, make them with trainable=False."
                )

    def _specs(self, enough: Collection[str] | None) -> dict[str, VariableSpec]:
        """Of every stage, or of as many as hold `enough`."""
        specs: dict[str, VariableSpec] = {}
        for graph in self._graphs():
            specs |= graph.variables.specs
            if enough is not None and set(enough) <= set(specs):
                break
        return specs

    def _graphs(self) -> Iterator[TowerGraph]:
        return map(self._graph, self._job.stages)

    def _built(self, name: str) -> TowerGraph:
        stage = self._job.stages[name]
        plan = self._job.plan(stage, training=not stage.collect)
        plan = dataclasses.replace(plan, placement=Placement(), xla=False)
        self._asked.append(TowerGraph(plan, training=not stage.collect))
        return self._asked[-1]


def _would_leak(job: Job, source: Source, origin: RunFolder) -> bool:
    """Only the very same split has its parts in the same folds."""
    if not job.model.holds_out:
        return False
    split = origin.facts().fingerprint, Settings(**origin.settings().run).seed_of_splits
    is_same = split == (job.facts.fingerprint, job.settings.seed_of_splits)
    return not is_same and bool((origin.seen().uses_of(source) == TRAINED).any())


def _chosen(weights: State, scopes: tuple[str, ...]) -> State:
    for scope in scopes:
        if not any(in_scopes(name, bare(scope)) for name in weights):
            raise UserError(
                f"--init_scopes {scope} matches nothing; that run has {_by_scope(weights)}."
            )
    return {name: v for name, v in weights.items() if not scopes or in_scopes(name, scopes)}


def _by_scope(names: Collection[str]) -> str:
    counts = Counter(name.split("/")[0] for name in names)
    return ", ".join(f"{scope} ({count} variables)" for scope, count in counts.items())
