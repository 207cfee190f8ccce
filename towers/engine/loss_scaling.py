"""Dynamic loss scaling, which keeps float16's small gradients from rounding to zero."""

from __future__ import annotations

import tensorflow as tf

from towers.engine.graph import TowerGraph
from towers.engine.variables import VariableSpec

INITIAL_SCALE = 2.0**15
STEPS_TO_DOUBLE = 2000
_LARGEST_SCALE = 2.0**30


class NoLossScaling:
    """For the precisions that have float32's range."""

    def __init__(self, graph: TowerGraph, scope: str) -> None:
        self.written: set[str] = set()

    def scaled(self, loss: tf.Tensor, home: int) -> tf.Tensor:
        return loss

    def unscaled(self, gradient: tf.Tensor, home: int) -> tf.Tensor:
        return gradient

    def adjust(self, home: int, loss: tf.Tensor, finite: tf.Tensor) -> tf.Tensor:
        """Sets the next step's scale, and says whether this one's made a gradient overflow."""
        return tf.constant(False)


class LossScaling(NoLossScaling):
    """The scale is a power of two, so it rounds nothing. It is stored with the optimiser's state.

    Every home sees the same totals, so all of them skip a step and change their scale together.
    """

    def __init__(self, graph: TowerGraph, scope: str) -> None:
        self._variables = graph.variables
        self._scale = VariableSpec(f"{scope}loss_scale", (), tf.float32, INITIAL_SCALE)
        self._steps = VariableSpec(f"{scope}steps_at_loss_scale", (), tf.float32)
        self.written = {self._scale.name, self._steps.name}
        for home in range(len(graph.plan.placement.homes)):
            with graph.on_home(home):
                self._variables.get(self._scale, home)
                self._variables.get(self._steps, home)

    def scaled(self, loss: tf.Tensor, home: int) -> tf.Tensor:
        return loss * self._variables.value(self._scale.name, home)

    def unscaled(self, gradient: tf.Tensor, home: int) -> tf.Tensor:
        return gradient / self._variables.value(self._scale.name, home)

    def adjust(self, home: int, loss: tf.Tensor, finite: tf.Tensor) -> tf.Tensor:
        scale = self._variables.value(self._scale.name, home)
        steps = self._variables.value(self._steps.name, home) + 1
        # No scale mends a loss that is itself not finite.
        overflowed = ~finite & tf.math.is_finite(loss) & (scale > 1)
        doubles = (steps >= STEPS_TO_DOUBLE) & (scale < _LARGEST_SCALE)
        new = {
            self._scale: scale * tf.where(overflowed, 0.5, tf.where(doubles, 2.0, 1.0)),
            self._steps: tf.where(overflowed | doubles, 0.0, steps),
        }
        writes = [self._variables.get(spec, home).assign(value) for spec, value in new.items()]
        with tf.control_dependencies(writes):
            return tf.identity(overflowed)
