"""A gradient transform turns the averaged gradients, by variable, into those that the rule gets.

It is a function of those gradients and a `Memory`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from towers.errors import UserError
from towers.optim.rule import assign_all

Gradients = dict[str, tf.Tensor]


class Memory:
    """What a transform keeps from step to step. Checkpoints hold it."""

    def __init__(self, make: Callable[[str, Any], tf.Variable]) -> None:
        self._make = make
        self._variables: dict[str, tf.Variable] = {}
        self._values: dict[str, tf.Tensor] = {}

    def get(self, name: str, initial: Any) -> tf.Tensor:
        """What was last kept under `name`; at the first step, `initial`, a number or an array."""
        if name not in self._variables:
            self._variables[name] = self._make(name, initial)
            self._values[name] = self._variables[name].read_value()
        return self._values[name]

    def keep(self, name: str, value: tf.Tensor) -> None:
        if name not in self._variables:
            raise UserError(f"Call memory.get({name!r}, initial) before memory.keep.")
        self._values[name] = value

    def written(self) -> tf.Operation:
        return assign_all(self._variables, self._values)


@dataclass
class ClipNorm:
    """Scales all gradients alike, so that their joint L2 norm is at most `limit`."""

    limit: float

    def __call__(self, gradients: Gradients, memory: Memory) -> Gradients:
        scale = self.limit / tf.maximum(tf.linalg.global_norm(list(gradients.values())), self.limit)
        return {name: gradient * scale for name, gradient in gradients.items()}
