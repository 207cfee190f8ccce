import tensorflow as tf

from towers.optim.rule import Rule, Weight


class SGD(Rule):
    """Plain gradient descent: value -= rate * gradient."""

    def apply(self, weight: Weight) -> tf.Operation:
        return subtract(weight.variable, weight.rate, weight.gradient)


def subtract(variable: tf.Variable, factor: tf.Tensor, delta: tf.Tensor) -> tf.Operation:
    """variable -= factor * delta, in one pass."""
    return tf.raw_ops.ResourceApplyGradientDescent(var=variable.handle, alpha=factor, delta=delta)
