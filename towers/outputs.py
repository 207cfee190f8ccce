"""What a tower returns."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import tensorflow as tf

from towers.errors import UserError


@dataclass(frozen=True)
class Loss:
    """Values with weights: over the global batch, sum(weights * values) / sum(weights), or 0.

    `values` has one row a sample. `weights` has one number a sample, or the shape of `values`.
    """

    values: tf.Tensor
    weights: tf.Tensor | None = None


@dataclass(frozen=True)
class Outputs:
    """What one tower computes. Every tensor has one row a sample.

    Stages train on `losses`. `metrics` are averaged like losses, and only reported.
    `predictions` are what the task needs to score and draw.
    """

    losses: Mapping[str, tf.Tensor | Loss]
    predictions: Mapping[str, tf.Tensor] = field(default_factory=dict)
    metrics: Mapping[str, tf.Tensor | Loss] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not all(isinstance(part, Mapping) for part in vars(self).values()):
            raise UserError('Outputs takes dictionaries, as in Outputs({"entropy": loss}).')
        if both := set(self.metrics) & {*self.losses, "loss"}:
            raise UserError(f"The metric {both.pop()!r} has the name of a loss. Rename it.")
