"""Any Keras optimiser as a rule: Keras computes the new values, and the engine keeps them."""

from __future__ import annotations

import inspect
import math
from typing import Any

import keras
import tensorflow as tf

from towers.errors import UserError
from towers.internals.keras_names import Stateless, excluded_from_decay
from towers.internals.tensorflow_names import eager_mode
from towers.optim.rule import Rule, Weight, assign_all

# Arguments that work on all variables or on several steps, with the setting to use instead.
_REFUSED = {
    "global_clipnorm": "clip_norm",
    "use_ema": "average_decay",
    "gradient_accumulation_steps": "accumulate",
    "loss_scale_factor": "precision",
    "inner_optimizer": "precision",
}


class KerasRule(Rule):
    """Each variable gets a copy of `optimizer`, so each can have a rate of its own."""

    def __init__(self, optimizer: keras.optimizers.Optimizer) -> None:
        with eager_mode():  # Keras reads its variables, and a graph is being built.
            self._config = optimizer.get_config() | {"learning_rate": 1.0}
        self._optimizer = optimizer
        for argument, setting in _REFUSED.items():
            if self._config.get(argument):
                raise UserError(
                    f"A Keras optimiser's {argument} is not supported. Use the setting {setting}."
                )
        if excluded_from_decay(optimizer)[0]:
            raise UserError("Give exclude_from_weight_decay var_names, not a var_list.")
        self._kind: Any = type(type(optimizer).__name__, (type(optimizer), Stateless), {})

    def apply(self, weight: Weight) -> tf.Operation:
        with eager_mode(), tf.device("CPU"):
            optimizer, stand_in = self._built_for(weight)
            steps, rate = optimizer.counters()
            own = [each for each in optimizer.variables if each is not steps and each is not rate]
            starts = [variable.numpy() for variable in own]
        # Keras numbers an unnamed variable through the whole process.
        kinds = (v.name.removeprefix(f"{stand_in.name}_").rstrip("_0123456789") for v in own)
        names = [f"{number}_{kind}" for number, kind in enumerate(kinds)]
        slots = {
            name: weight.slot(name, start if start.any() or start.shape != stand_in.shape else None)
            for name, start in zip(names, starts, strict=True)
        }
        values = [
            (stand_in, weight.value),
            (steps, tf.cast(weight.count - 1, steps.dtype)),
            (rate, tf.cast(weight.rate, rate.dtype)),
            *(
                (variable, tf.cast(slots[name].read_value(), variable.dtype))
                for name, variable in zip(names, own, strict=True)
            ),
        ]
        with keras.StatelessScope(values, initialize_variables=False) as scope:
            optimizer.apply_one(weight.gradient, stand_in)
        new = {
            name: tf.cast(scope.get_current_value(variable), weight.value.dtype)
            for name, variable in zip(["value", *names], [stand_in, *own], strict=True)
        }
        return assign_all({"value": weight.variable, **slots}, new)

    def _built_for(self, weight: Weight) -> tuple[Stateless, keras.Variable]:
        optimizer = self._kind.from_config(dict(self._config))
        if pattern := excluded_from_decay(self._optimizer)[1]:
            optimizer.exclude_from_weight_decay(var_names=[pattern.pattern.replace("/", "_")])
        shape, dtype = tuple(weight.value.shape), weight.value.dtype.name
        stand_in = keras.Variable("zeros", shape, dtype, name=weight.name.replace("/", "_"))
        optimizer.build([stand_in])
        return optimizer, stand_in


def has_own_rate(optimizer: keras.optimizers.Optimizer, peak: float) -> bool:
    """Whether it was given a rate or a schedule, other than the stage's."""
    rate = optimizer.get_config().get("learning_rate")
    declared = inspect.signature(type(optimizer)).parameters.get("learning_rate")
    usual = [
        peak,
        *([declared.default] if declared and isinstance(declared.default, float) else []),
    ]
    return not (isinstance(rate, float) and any(math.isclose(rate, r, rel_tol=1e-6) for r in usual))
