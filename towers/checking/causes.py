"""From the pattern of a stage's differences to what in the model probably makes them."""

from __future__ import annotations

from collections.abc import Collection

from towers.checking.probes import UPDATE
from towers.checking.report import Comparison
from towers.context import TowerDependence
from towers.data.io.problems import some
from towers.engine.graph import TowerGraph


def likely_causes(comparison: Comparison, graph: TowerGraph, passed: Collection[str]) -> list[str]:
    """`passed` names the stage's earlier cases that showed no difference."""
    causes: list[str] = [notice for notice in graph.notices if isinstance(notice, TowerDependence)]
    return causes + _draws(graph) or [_guess(comparison, graph, passed)]


def causes_of_other_bits(graph: TowerGraph) -> list[str]:
    return _draws(graph) or [
        "The model keeps state outside its variables, as a tf.numpy_function can, or one of its "
        "kernels is not deterministic on this hardware."
    ]


def _draws(graph: TowerGraph) -> list[str]:
    if not (draws := graph.random_ops()):
        return []
    return [
        f"tf.random or slim.dropout draws other numbers on each tower ({some(draws)}). "
        "Use towers.layers.dropout or context.random_uniform, which follow the sample."
    ]


def _guess(comparison: Comparison, graph: TowerGraph, passed: Collection[str]) -> str:
    if all(name.startswith(UPDATE) for name in comparison.differing):
        return (
            "context.update is given a statistic of one tower's samples, such as a variance or a "
            "maximum, whose mean over towers is not that of the batch. Use context.all_sum."
        )
    if comparison.case == "padded" and "uneven" in passed:
        return "Padded samples enter a statistic. Weight them by context.real, unless that is None."
    if comparison.case in ("uneven", "padded") and "even" in passed and graph.mixes_samples:
        return (
            "Towers count equally although their sizes differ. Pass sums and counts to "
            "context.all_sum, not means."
        )
    return (
        "The model mixes samples within a tower, as a mean over axis 0, a shuffle or a use of the "
        "tower's size does. Treat each sample alone, or sum over all towers with context.all_sum "
        "(towers.layers.batch_norm does), or see all samples with context.all_gather."
    )
