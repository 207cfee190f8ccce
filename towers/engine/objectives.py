"""Holds a stage to its model: its losses and scopes must exist, and none may be forgotten."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from towers.config.scopes import bare, in_scopes, names_of
from towers.engine.graph import TowerGraph
from towers.engine.placement import Placement
from towers.errors import UserError

if TYPE_CHECKING:
    from towers.stage import Turn


def check_objective(graph: TowerGraph) -> None:
    stage = graph.plan.stage
    _refuse_losses_between_samples(graph)
    _check_scopes(graph, tuple(stage.rate_scales or ()), "scales the rate of")
    for turn in stage.each_turn:
        _check_scopes(graph, names_of(turn.scopes), "names")
        if not graph.loss_names or not set(names_of(turn.loss)) <= set(graph.loss_names):
            raise UserError(
                f"Stage {stage.name!r} trains on the loss {turn.loss!r}, but tower() returns "
                f"the losses {graph.loss_names}. Make the names agree."
            )
    named = [names_of(t.loss) for s in graph.plan.stages if not s.collect for t in s.each_turn]
    untrained = set(graph.loss_names).difference(graph.plan.model.spare_losses, *named)
    if named and all(named) and untrained:
        raise UserError(
            f"No stage trains the loss {min(untrained)!r}. Add it to a stage's loss or, if it is "
            "only to be reported, return it among the metrics."
        )


def updated_by(graph: TowerGraph, turn: Turn) -> list[str]:
    """The variables whose `context.update` this turn applies.

    Beside those of its scopes, the last turn takes those that belong to no layer and no stage, as
    a teacher's do. The state of a frozen layer stays as it is.
    """
    stage, specs = graph.plan.stage, graph.variables.specs
    named = [bare(x) for each in graph.plan.stages for t in each.each_turn for x in t.scopes]
    named += [bare(scope) for each in stage.each_turn for scope in each.scopes]
    trainable = [name for name, spec in specs.items() if spec.trainable]

    def is_free(name: str) -> bool:
        if specs[name].trainable:
            raise UserError(
                f"context.update sets {name}, which is trainable and outside the scopes of stage "
                f"{stage.name!r}. Make it with trainable=False, or use layers.teacher."
            )
        scope = name
        while scope := scope.rpartition("/")[0]:
            if neighbours := [each for each in trainable if in_scopes(each, scope)]:
                return any(map(stage.trains, neighbours)) and not in_scopes(name, tuple(named))
        return not in_scopes(name, tuple(named))

    is_last = turn == stage.each_turn[-1]
    return [
        name
        for name in graph.towers[0].updates
        if turn.trains(name) or (is_last and not stage.trains(name) and is_free(name))
    ]


def _check_scopes(graph: TowerGraph, scopes: tuple[str, ...], doing: str) -> None:
    trainable = (name for name, spec in graph.variables.specs.items() if spec.trainable)
    names = [*trainable, *graph.towers[0].updates]
    for scope in scopes:
        if not any(in_scopes(name, bare(scope)) for name in names):
            known = sorted({name.split("/")[0] for name in names})
            raise UserError(
                f"Stage {graph.plan.stage.name!r} {doing} the scope {scope!r}, which matches no "
                f"trainable variable. The model's scopes are: {', '.join(known) or 'none'}."
            )


def _refuse_losses_between_samples(graph: TowerGraph) -> None:
    """[n] less [n, 1] is [n, n]. A second batch size tells that from a chance match."""
    if square := set(graph.towers[0].square):
        plan = graph.plan
        stage = replace(plan.stage, batch_size=plan.slicing.tower_sizes[0] + 1)
        other = replace(plan, stage=stage, placement=Placement(), accumulate=1, xla=False)
        if square := square & set(TowerGraph(other, training=True).towers[0].square):
            raise UserError(
                f"The loss or metric {square.pop()!r} has the shape [samples, samples], so it "
                "pairs each sample with the others on its tower. Usually a [samples, 1] "
                "tensor has met a [samples] one: squeeze the first."
            )
