"""The contract of an update rule, which is what other libraries call an optimiser."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import tensorflow as tf

from towers.errors import UserError


@dataclass(frozen=True)
class Weight:
    """One variable at one step."""

    name: str
    variable: tf.Variable
    value: tf.Tensor  # Before the step.
    gradient: tf.Tensor  # Averaged over all towers, and transformed.
    rate: tf.Tensor
    count: tf.Tensor  # Of the stage's applied steps, this one included.
    slot: Callable[..., tf.Variable]  # (name, initial=zeros): state that checkpoints keep.


class Rule:
    """A subclass names its `slots` and writes `update`; or it writes `apply`, for fused kernels."""

    slots: tuple[str, ...] = ()  # Each starts as zeros of the variable's shape.
    # Whether the stage's weight decay shrinks the weights itself, or is added to the gradient.
    decouples_decay = False

    def update(self, weight: Weight, slots: Mapping[str, tf.Tensor]) -> Mapping[str, tf.Tensor]:
        """The variable's new "value", and that of each slot."""
        raise NotImplementedError(f"{type(self).__name__} must define update(self, weight, slots).")

    def apply(self, weight: Weight) -> tf.Operation:
        """An op that writes the variable and its slots."""
        slots = {name: weight.slot(name) for name in self.slots}
        new = self.update(weight, {name: slot.read_value() for name, slot in slots.items()})
        variables = {"value": weight.variable, **slots}
        if not isinstance(new, Mapping) or set(new) != set(variables):
            raise UserError(
                f"{type(self).__name__}.update must return a dictionary of {list(variables)}."
            )
        return assign_all(variables, new)


def assign_all(variables: Mapping[str, tf.Variable], new: Mapping[str, tf.Tensor]) -> tf.Operation:
    with tf.control_dependencies(list(new.values())):
        return tf.group([variables[name].assign(new[name], read_value=False) for name in variables])
