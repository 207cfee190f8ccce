"""A train op at one home: weight decay, finite check, transforms, the rule, averaging."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from towers.engine.variables import AVERAGE, Variables, VariableSpec
from towers.optim.rule import Weight
from towers.optim.sgd import subtract
from towers.optim.update import Update, rule_of, transforms_of


class TrainOp:
    """Built under the home's device scope. `op` changes nothing unless `finite` is true.

    Its own state lies under `scope`. `updates` are new values of variables that are not trained,
    such as moving statistics. Nothing is written before all of `after` has been computed.
    """

    def __init__(
        self,
        update: Update,
        variables: Variables,
        home: int,
        *,
        scope: str,
        gradients: Mapping[str, tf.Tensor],
        updates: Mapping[str, tf.Tensor],
        rate: tf.Tensor,
        after: Sequence[tf.Tensor],
    ) -> None:
        self._update, self._variables, self._home, self._scope = update, variables, home, scope
        self._rule, self._rate = rule_of(update), rate
        self.written: set[str] = set()

        gradients = {name: self._with_decay(name, value) for name, value in gradients.items()}
        self.norm = tf.linalg.global_norm(list(gradients.values()))
        self.finite = tf.math.is_finite(
            tf.add_n([self.norm, *(tf.reduce_sum(value) for value in updates.values())])
        )
        with tf.control_dependencies(after):
            # Ops that depend on the branch of a Switch that is not taken are skipped.
            go = tf.identity(tf.raw_ops.Switch(data=self.finite, pred=self.finite).output_true)
        with tf.control_dependencies([go]):
            counter = self._state(VariableSpec(f"{scope}updates", (), tf.int64))
            self._count = tf.cast(counter.assign_add(1), rate.dtype)
            for transform in transforms_of(update):
                gradients = transform(gradients)
            ops = [self._train(name, gradient) for name, gradient in gradients.items()]
            for name, new in updates.items():
                ops.append(self._state(variables.specs[name]).assign(new, read_value=False))
        self.op = tf.group(*ops, self._count)

    def _with_decay(self, name: str, gradient: tf.Tensor) -> tf.Tensor:
        if self._decay(name) and not self._rule.decouples_decay:
            return gradient + self._decay(name) * self._variables.value(name, self._home)
        return gradient

    def _decay(self, name: str) -> float:
        return self._update.weight_decay if len(self._variables.specs[name].shape) > 1 else 0.0

    def _train(self, name: str, gradient: tf.Tensor) -> tf.Operation:
        spec, value = self._variables.specs[name], self._variables.value(name, self._home)
        variable, rate, slot = self._state(spec), self._rate, functools.partial(self._slot, spec)
        shrunk = []
        if self._decay(name) and self._rule.decouples_decay:
            shrunk = [subtract(variable, rate * self._decay(name), value)]
        with tf.control_dependencies(shrunk):
            op = self._rule.apply(Weight(name, variable, value, gradient, rate, self._count, slot))
        if not self._update.average_decay:
            return op
        average = self._state(VariableSpec(AVERAGE + name, spec.shape, spec.dtype))
        # Early averages forget quickly, or they would stay near the initial weights.
        forget = 1 - tf.minimum((1 + self._count) / (10 + self._count), self._update.average_decay)
        with tf.control_dependencies([op]):
            return subtract(average, forget, average.read_value() - variable.read_value())

    def _slot(self, of: VariableSpec, name: str, initial: Any = None) -> tf.Variable:
        shape, initial = (of.shape, 0) if initial is None else (np.shape(initial), initial)
        return self._state(VariableSpec(f"{self._scope}{of.name}/{name}", shape, of.dtype, initial))

    def _state(self, spec: VariableSpec) -> tf.Variable:
        self.written.add(spec.name)
        return self._variables.get(spec, self._home)
