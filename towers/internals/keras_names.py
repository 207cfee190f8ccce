"""What Keras does not make public. Any release may change it, so each has a test."""

from __future__ import annotations

from typing import Any

import keras
from keras.src.optimizers.base_optimizer import BaseOptimizer

FROZEN = {"_trainable": False}  # As a layer's field, which leaves its variables as they are.


class Stateless(keras.optimizers.Optimizer):
    """Undoes what Keras adds for TensorFlow's variables, which a StatelessScope cannot see."""

    assign, assign_add = BaseOptimizer.assign, BaseOptimizer.assign_add
    assign_sub, _var_key = BaseOptimizer.assign_sub, BaseOptimizer._var_key
    _apply_weight_decay = BaseOptimizer._apply_weight_decay
    _backend_update_step = BaseOptimizer._backend_update_step

    def counters(self) -> tuple[keras.Variable, keras.Variable]:
        """Returns the variables of its number of steps and of its rate."""
        return self._iterations, self._learning_rate

    def apply_one(self, gradient: Any, variable: keras.Variable) -> None:
        self._backend_apply_gradients([gradient], [variable])


def excluded_from_decay(optimizer: keras.optimizers.Optimizer) -> tuple[Any, Any]:
    """Returns the variables that were listed, and the pattern of the names; either may be None."""
    names = ("_exclude_from_weight_decay", "_exclude_from_weight_decay_pattern")
    return getattr(optimizer, names[0], None), getattr(optimizer, names[1], None)


def all_layers(network: keras.Model) -> list[keras.Layer]:
    return list(network._flatten_layers())


def eager_logits(result: Any) -> Any:
    """What a softmax or a sigmoid of Keras made this eager tensor from, or else itself."""
    return getattr(result, "_keras_logits", result)
