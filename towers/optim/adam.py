from dataclasses import dataclass

import tensorflow as tf

from towers.optim.rule import Rule, Weight


@dataclass
class Adam(Rule):
    """m and v are moving averages of the gradient and its square, with decays `beta1` and `beta2`.

    value -= rate * sqrt(1 - beta2^count) / (1 - beta1^count) * m / (sqrt(v) + epsilon).
    With `decouples_decay` it is AdamW.
    """

    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8
    decouples_decay: bool = False

    def apply(self, weight: Weight) -> tf.Operation:
        return tf.raw_ops.ResourceApplyAdam(
            var=weight.variable.handle,
            m=weight.slot("m").handle,
            v=weight.slot("v").handle,
            beta1_power=self.beta1**weight.count,
            beta2_power=self.beta2**weight.count,
            lr=weight.rate,
            beta1=self.beta1,
            beta2=self.beta2,
            epsilon=self.epsilon,
            grad=weight.gradient,
        )
