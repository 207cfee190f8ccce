"""A train op at one home: weight decay, transforms, finite check, the rule, averaging."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from towers.engine.variables import AVERAGE, Variables, VariableSpec
from towers.errors import UserError
from towers.optim.rule import Weight
from towers.optim.sgd import subtract
from towers.optim.transforms import Gradients, Memory
from towers.optim.update import Update, rate_scale, rule_of, transforms_of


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
        loss: tf.Tensor | None = None,
        rate: tf.Tensor,
        after: Sequence[tf.Tensor],
    ) -> None:
        self._update, self._variables, self._home, self._scope = update, variables, home, scope
        self._rule, self._rate = rule_of(update), rate
        self.written: set[str] = set()

        gradients = {name: self._with_decay(name, value) for name, value in gradients.items()}
        self._gradients = gradients
        self.norm = tf.linalg.global_norm(list(gradients.values()))
        flat = [new if new.shape.rank == 1 else tf.reshape(new, [-1]) for new in updates.values()]
        checked = [self.norm, *([tf.reduce_sum(tf.concat(flat, 0))] if flat else [])]
        checked += [] if loss is None else [loss]
        gradients, memories = self._transformed(gradients)
        if update.gradient_transforms:
            checked.append(tf.linalg.global_norm(list(gradients.values())))
        self.finite = tf.math.is_finite(tf.add_n(checked))
        with tf.control_dependencies(after):
            go = tf.identity(_if(self.finite, self.finite))
        with tf.control_dependencies([go]):
            counter = self._state(VariableSpec(f"{scope}updates", (), tf.int64))
            self._count = tf.cast(counter.assign_add(1), rate.dtype)
            ops = [memory.written() for memory in memories]
            self._trained = {name: self._train(name, each) for name, each in gradients.items()}
            ops += self._trained.values()
            for name, new in updates.items():
                ops.append(self._state(variables.specs[name]).assign(new, read_value=False))
        self.op = tf.group(*ops, self._count)

    def norms(self, names: Sequence[str], measures_updates: tf.Tensor) -> tf.Tensor:
        """[2, names]: the L2 norms of each gradient, and of each change if that is asked for."""
        changes = []
        for name in names:
            # To keep the old value costs a copy, so only the branch that is taken holds it.
            old = _if(measures_updates, self._variables.value(name, self._home))
            with tf.control_dependencies([self._trained[name], tf.identity(old)]):
                new = self._variables.get(self._variables.specs[name], self._home).read_value()
            changes.append(tf.nn.l2_loss(new - old))
        nothing = _if(~(measures_updates & self.finite), tf.zeros([len(names)], self._rate.dtype))
        halves = [
            tf.stack([tf.nn.l2_loss(self._gradients[name]) for name in names]),
            tf.raw_ops.Merge(inputs=[tf.stack(changes), nothing]).output,
        ]
        return tf.sqrt(2 * tf.stack(halves))

    def _transformed(self, gradients: Gradients) -> tuple[Gradients, list[Memory]]:
        memories = []
        for number, transform in enumerate(transforms_of(self._update)):
            owner = VariableSpec(f"transform_{number}", (), self._rate.dtype)
            memory = Memory(functools.partial(self._slot, owner))
            names, gradients = set(gradients), transform(dict(gradients), memory)
            if not isinstance(gradients, Mapping) or set(gradients) != names:
                raise UserError("A gradient transform must return a gradient for each name it got.")
            memories.append(memory)
        return gradients, memories

    def _with_decay(self, name: str, gradient: tf.Tensor) -> tf.Tensor:
        if self._decay(name) and not self._rule.decouples_decay:
            return gradient + self._decay(name) * self._variables.value(name, self._home)
        return gradient

    def _decay(self, name: str) -> float:
        return self._update.weight_decay if len(self._variables.specs[name].shape) > 1 else 0.0

    def _train(self, name: str, gradient: tf.Tensor) -> tf.Operation:
        spec, value = self._variables.specs[name], self._variables.value(name, self._home)
        variable, slot = self._state(spec), functools.partial(self._slot, spec)
        rate = self._rate * scale if (scale := rate_scale(self._update, name)) != 1 else self._rate
        shrunk = []
        if self._decay(name) and self._rule.decouples_decay:
            shrunk = [subtract(variable, rate * self._decay(name), value)]
        with tf.control_dependencies(shrunk):
            value = variable.read_value() if shrunk else value
            weight = Weight(name, variable, value, gradient, rate, self._count, slot)
            op = self._rule.apply(weight) if scale else tf.no_op()  # Some rules divide by the rate.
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


def _if(condition: tf.Tensor, value: tf.Tensor) -> tf.Tensor:
    """All that depends on the result is skipped unless `condition` holds."""
    return tf.raw_ops.Switch(data=value, pred=condition).output_true
