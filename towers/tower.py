"""One tower: calls the model on its own copies of the variables, and holds it to the contract."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from towers.context import Context
from towers.errors import UserError
from towers.model import Loss, Model, Outputs
from towers.variables import VariableSpec

_REGULARIZERS = tf.compat.v1.GraphKeys.REGULARIZATION_LOSSES


class Tower:
    """Built under the caller's device scope. `fetch` supplies each variable's value.

    `sums` and `weights` hold, for each loss and metric, one weighted value and one weight a
    sample; padded samples have 0 in both.
    """

    def __init__(
        self,
        model: Model,
        batch: Mapping[str, tf.Tensor],
        context: Context,
        fetch: Callable[[VariableSpec], tf.Tensor],
        seed: int = 0,
    ) -> None:
        self.context = context
        self.dtype = tf.float64 if context.dtype == tf.float64 else tf.float32
        self.values: dict[str, tf.Tensor] = {}  # Gradients are taken with respect to these.
        self._fetch, self._fetching = fetch, False
        self._handed_out: dict[tuple[str, tf.DType], tf.Tensor] = {}

        graph = tf.compat.v1.get_default_graph()
        graph.clear_collection(_REGULARIZERS)
        with (
            tf.compat.v1.variable_scope(
                tf.compat.v1.get_variable_scope(),
                custom_getter=self._get_variable,
                dtype=context.dtype,
                auxiliary_name_scope=False,
            ),
            tf.variable_creator_scope(self._refuse_own_variables),
            _seeded_python(seed),
        ):
            outputs = model.tower(_Inputs(batch, context.dtype), context)
        if not isinstance(outputs, Outputs):
            raise UserError(f"tower() must return towers.Outputs, not {type(outputs).__name__}.")
        if both := set(outputs.losses) & set(outputs.metrics):
            raise UserError(f"{both.pop()!r} names both a loss and a metric. Rename one.")

        self.penalties = [tf.cast(p, self.dtype) for p in graph.get_collection(_REGULARIZERS)]
        self.updates = self._named_updates()
        self.predictions = {
            name: self._widen(self._per_sample(f"prediction {name!r}", tensor))
            for name, tensor in outputs.predictions.items()
        }
        self.loss_names = list(outputs.losses)
        self.weighted: list[str] = []  # Those whose total weight is known only at run time.
        self.sums: dict[str, tf.Tensor] = {}
        self.weights: dict[str, tf.Tensor] = {}
        for name, term in {**outputs.losses, **outputs.metrics}.items():
            self._add_term(name, term if isinstance(term, Loss) else Loss(term))

    def _get_variable(self, getter: Any, name: str, **request: Any) -> tf.Tensor:
        spec = self._spec(name, request)
        if name not in self.values:
            self._fetching = True
            self.values[name] = tf.identity(self._fetch(spec))
            self._fetching = False
            regularizer = request.get("regularizer")
            if regularizer and (penalty := regularizer(self.values[name])) is not None:
                tf.compat.v1.add_to_collection(_REGULARIZERS, penalty)
        if not self.values[name].shape.is_compatible_with(spec.shape):
            raise UserError(
                f"The variable {name} is asked for with shapes {self.values[name].shape} and "
                f"{spec.shape}. Give the two layers different scopes."
            )
        dtype = tf.as_dtype(request.get("dtype") or self.context.dtype).base_dtype
        if (name, dtype) not in self._handed_out:
            self._handed_out[name, dtype] = tf.cast(self.values[name], dtype)
        return self._handed_out[name, dtype]

    def _spec(self, name: str, request: Mapping[str, Any]) -> VariableSpec:
        initializer, shape = request.get("initializer"), request.get("shape")
        dtype = tf.as_dtype(request.get("dtype") or tf.float32).base_dtype
        if initializer is None:
            initializer = tf.compat.v1.glorot_uniform_initializer() if dtype.is_floating else 0
        elif isinstance(initializer, type):
            initializer = initializer()
        elif not callable(initializer):
            initializer = tf.get_static_value(initializer)
            if shape is None and initializer is not None:
                shape = np.shape(initializer)
        if shape is None and name in self.values:
            shape = self.values[name].shape
        if initializer is None or shape is None or not tf.TensorShape(shape).is_fully_defined():
            raise UserError(
                f"The variable {name} needs a fixed shape, and an initializer that is a constant "
                "or a function, such as tf.compat.v1.random_normal_initializer()."
            )
        return VariableSpec(
            name,
            tuple(tf.TensorShape(shape).as_list()),
            self.dtype if dtype.is_floating else dtype,
            initializer,
            trainable=dtype.is_floating and request.get("trainable") is not False,
        )

    def _refuse_own_variables(self, create: Callable[..., Any], **arguments: Any) -> Any:
        if not self._fetching:
            raise UserError(
                f"tower() made the variable {arguments.get('name') or ''} with tf.Variable, which "
                "would give each tower its own. Use slim or tf.compat.v1.get_variable; for Keras "
                "layers, use towers.KerasModel."
            )
        return create(**arguments)

    def _named_updates(self) -> dict[str, tf.Tensor]:
        names = {tensor: name for (name, _), tensor in self._handed_out.items()}
        if any(v not in names or not v.dtype.is_floating for v in self.context.updates):
            raise UserError("context.update takes a float variable as get_variable returned it.")
        return {names[v]: tf.cast(new, self.dtype) for v, new in self.context.updates.items()}

    def _add_term(self, name: str, term: Loss) -> None:
        values = tf.cast(self._per_sample(f"loss or metric {name!r}", term.values), self.dtype)
        within_sample = list(range(1, values.shape.rank))
        weights = tf.ones_like(self.context.keys, self.dtype)
        if term.weights is not None:
            self.weighted.append(name)
            given = self._per_sample(f"weights of {name!r}", term.weights)
            weights = tf.stop_gradient(tf.cast(given, self.dtype))
        if weights.shape.rank == 1:
            sums = tf.math.multiply_no_nan(tf.reduce_mean(values, within_sample), weights)
        elif weights.shape.is_compatible_with(values.shape):
            sums = tf.reduce_sum(tf.math.multiply_no_nan(values, weights), within_sample)
            weights = tf.reduce_sum(weights, within_sample)
        else:
            raise UserError(
                f"The weights of {name!r} have shape {weights.shape}. Give one weight a sample, "
                f"or the shape of the values, {values.shape}."
            )
        if self.context.real is not None:
            real = tf.cast(self.context.real, self.dtype)
            sums, weights = tf.math.multiply_no_nan(sums, real), weights * real
        self.sums[name], self.weights[name] = sums, weights

    def _per_sample(self, what: str, value: Any) -> tf.Tensor:
        tensor, samples = tf.convert_to_tensor(value), self.context.keys.shape
        if not tensor.shape.rank or not tensor.shape[:1].is_compatible_with(samples):
            raise UserError(
                f"The {what} has shape {tensor.shape}, but must have one row a sample "
                f"({samples[0]} here). Leave out the mean over the batch: the engine takes it "
                "over all towers."
            )
        return tensor

    def _widen(self, tensor: tf.Tensor) -> tf.Tensor:
        return tf.cast(tensor, self.dtype) if tensor.dtype.is_floating else tensor


class _Inputs(dict[str, tf.Tensor]):
    """The batch as the model sees it. Images travel as bytes and become [0, 1] on the tower."""

    def __init__(self, batch: Mapping[str, tf.Tensor], dtype: tf.DType) -> None:
        super().__init__(batch)
        for name, tensor in batch.items():
            if name == "image" and tensor.dtype == tf.uint8:
                self[name] = tf.cast(tf.cast(tensor, tf.float32) / 255, dtype)
            elif tensor.dtype.is_floating:
                self[name] = tf.cast(tensor, dtype)

    def __missing__(self, name: str) -> tf.Tensor:
        raise UserError(
            f"The model reads batch[{name!r}], but the data has only {', '.join(self)}. "
            "Check the model's task, and that the data suits it."
        )


@contextlib.contextmanager
def _seeded_python(seed: int) -> Iterator[None]:
    """Keras's initialisers draw their seeds from Python's generator when they are made."""
    state = random.getstate()
    random.seed(seed)
    try:
        yield
    finally:
        random.setstate(state)
