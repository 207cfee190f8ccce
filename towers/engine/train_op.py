"""A stage's train op at one home: weight decay, finite check, clipping, update, averaging."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import tensorflow as tf

from towers.engine.variables import AVERAGE, OPTIMIZER, Variables, VariableSpec
from towers.stage import Stage

_BETA1, _BETA2, _EPSILON = 0.9, 0.999, 1e-8


class Optimizer:
    """Built under the home's device scope. `op` changes nothing unless `finite` is true.

    `updates` are new values of variables that are not trained, such as moving statistics.
    Nothing is written before all of `after` has been computed.
    """

    def __init__(
        self,
        stage: Stage,
        variables: Variables,
        home: int,
        *,
        gradients: Mapping[str, tf.Tensor],
        updates: Mapping[str, tf.Tensor],
        rate: tf.Tensor,
        after: Sequence[tf.Tensor],
    ) -> None:
        self._stage, self._variables, self._home = stage, variables, home
        self._dtype = rate.dtype
        self.state_names: list[str] = []

        gradients = {name: self._with_decay(name, value) for name, value in gradients.items()}
        self.norm = tf.linalg.global_norm(list(gradients.values()))
        self.finite = tf.math.is_finite(
            tf.add_n([self.norm, *(tf.reduce_sum(value) for value in updates.values())])
        )
        if stage.clip_norm:
            scale = stage.clip_norm / tf.maximum(self.norm, stage.clip_norm)
            gradients = {name: gradient * scale for name, gradient in gradients.items()}

        with tf.control_dependencies(after):
            # Ops that depend on the branch of a Switch that is not taken are skipped.
            go = tf.identity(tf.raw_ops.Switch(data=self.finite, pred=self.finite).output_true)
        with tf.control_dependencies([go]):
            counter = VariableSpec(f"{OPTIMIZER}{stage.name}/updates", (), tf.int64)
            count = tf.cast(self._state(counter).assign_add(1), self._dtype)
            self._rate, self._count = rate, count
            self._adam = [self._scalar(_BETA1) ** count, self._scalar(_BETA2) ** count, rate]
            self._adam += [self._scalar(value) for value in (_BETA1, _BETA2, _EPSILON)]
            # Early averages forget quickly, or they would stay near the initial weights.
            self._forget = 1 - tf.minimum(
                self._scalar(stage.average_decay), (1 + count) / (10 + count)
            )
            ops = [self._train(name, gradient) for name, gradient in gradients.items()]
            ops += [
                self._variable(name).assign(new, read_value=False) for name, new in updates.items()
            ]
        self.op = tf.group(*ops, count)

    def _with_decay(self, name: str, gradient: tf.Tensor) -> tf.Tensor:
        if self._decay(name) and self._stage.optimizer != "adamw":
            return gradient + self._decay(name) * self._variables.value(name, self._home)
        return gradient

    def _decay(self, name: str) -> float:
        return self._stage.weight_decay if len(self._variables.specs[name].shape) > 1 else 0.0

    def _train(self, name: str, gradient: tf.Tensor) -> tf.Operation:
        variable = self._variable(name)
        shrunk = []
        if self._decay(name) and self._stage.optimizer == "adamw":
            value = self._variables.value(name, self._home)
            shrunk = [_subtract(variable, self._rate * self._decay(name), value)]
        with tf.control_dependencies(shrunk):
            op = self._apply(name, variable, gradient)
        if not self._stage.average_decay:
            return op
        spec = self._variables.specs[name]
        average = self._state(VariableSpec(AVERAGE + name, spec.shape, spec.dtype))
        with tf.control_dependencies([op]):
            return _subtract(average, self._forget, average.read_value() - variable.read_value())

    def _apply(self, name: str, variable: tf.Variable, gradient: tf.Tensor) -> tf.Operation:
        if self._stage.optimizer == "sgd":
            return _subtract(variable, self._rate, gradient)
        if self._stage.optimizer == "momentum":
            return tf.raw_ops.ResourceApplyMomentum(
                var=variable.handle,
                accum=self._slot(name, "momentum"),
                lr=self._rate,
                grad=gradient,
                momentum=self._scalar(self._stage.momentum),
                use_nesterov=self._stage.nesterov,
            )
        arguments = ("beta1_power", "beta2_power", "lr", "beta1", "beta2", "epsilon")
        return tf.raw_ops.ResourceApplyAdam(
            var=variable.handle,
            m=self._slot(name, "m"),
            v=self._slot(name, "v"),
            grad=gradient,
            **dict(zip(arguments, self._adam, strict=True)),
        )

    def _scalar(self, value: float) -> tf.Tensor:
        return tf.constant(value, self._dtype)

    def _variable(self, name: str) -> tf.Variable:
        return self._state(self._variables.specs[name])

    def _slot(self, name: str, slot: str) -> tf.Tensor:
        spec = self._variables.specs[name]
        slot_name = f"{OPTIMIZER}{self._stage.name}/{name}/{slot}"
        return self._state(VariableSpec(slot_name, spec.shape, spec.dtype)).handle

    def _state(self, spec: VariableSpec) -> tf.Variable:
        """A variable that this op writes."""
        self.state_names.append(spec.name)
        return self._variables.get(spec, self._home)


def _subtract(variable: tf.Variable, factor: tf.Tensor, delta: tf.Tensor) -> tf.Operation:
    """variable -= factor * delta, in one pass."""
    return tf.raw_ops.ResourceApplyGradientDescent(var=variable.handle, alpha=factor, delta=delta)
