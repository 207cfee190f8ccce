from dataclasses import dataclass

import tensorflow as tf

from towers.optim.rule import Rule, Weight


@dataclass
class Momentum(Rule):
    """velocity = momentum * velocity + gradient, and value -= rate * velocity.

    With `nesterov`, the step looks ahead: value -= rate * (gradient + momentum * velocity).
    """

    momentum: float = 0.9
    nesterov: bool = False

    def apply(self, weight: Weight) -> tf.Operation:
        return tf.raw_ops.ResourceApplyMomentum(
            var=weight.variable.handle,
            accum=weight.slot("momentum").handle,
            lr=weight.rate,
            grad=weight.gradient,
            momentum=self.momentum,
            use_nesterov=self.nesterov,
        )
