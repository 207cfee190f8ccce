"""One tower: calls the model on its own copies of the variables, and holds it to the contract."""

from __future__ import annotations

import contextlib
import random
import re
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from towers.context import Context
from towers.engine.getter import Getter
from towers.engine.op_search import has_effect
from towers.engine.variables import VariableSpec
from towers.errors import UserError
from towers.internals.tensorflow_names import effects_in_branches
from towers.outputs import Loss, Outputs

if TYPE_CHECKING:
    from towers.model import Model

# A tower's asserts are run although nothing uses them.
tf.get_logger().addFilter(lambda record: "Object was never used" not in record.getMessage())

_KEYS = tf.compat.v1.GraphKeys
_SLIM_BATCH_NORM = (
    "slim.batch_norm does not work on this TensorFlow. Use towers.layers.batch_norm, with "
    "normalizer_params={'context': context}."
)
# What a slim user tries first, by the words of the error that it raises.
_ADVICE = {
    "No module named 'tf_keras'": _SLIM_BATCH_NORM,
    "has no attribute 'Tensor'": _SLIM_BATCH_NORM,
    "required positional argument: 'context'": "This layer needs the tower's context: pass "
    "normalizer_params={'context': context}, or use slim.arg_scope([layer], context=context).",
    "has no attribute 'assign": "A tower gets a variable's value, which it cannot assign to. "
    "Use context.update(variable, value).",
}
_MIXED_TYPES = (
    "The model mixes float32 with {0} tensors. Under --precision {0}, a float input other than "
    "image and features stays float32, since it may be a target. Cast it to context.dtype, or cast "
    "the model's output to float32."
)


class Tower:
    """Built under the caller's device scope. `fetch` supplies each variable's value.

    `sums` and `weights` hold, for each loss and metric, one weighted value and one weight a
    sample; padded samples have 0 in both. `effects` are its prints and asserts.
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
        graph, getter = tf.compat.v1.get_default_graph(), Getter(fetch, self.dtype)
        earlier = len(graph.get_operations())
        with effects_in_branches(graph):
            outputs = called(model, batch, context, getter, seed)
        effects = list(filter(has_effect, graph.get_operations()[earlier:]))
        self.effects = [tf.group(effects)] if effects else []
        if graph.get_collection(_KEYS.UPDATE_OPS):
            raise UserError("Nothing runs the UPDATE_OPS collection. Use context.update.")

        self.values = getter.values
        self.penalties = [
            tf.cast(self._outside_control_flow("A regulariser", penalty), self.dtype)
            for penalty in graph.get_collection(_KEYS.REGULARIZATION_LOSSES)
        ]
        self.updates = self._named_updates(getter.names)
        self.predictions = {
            name: self._widen(self._per_sample(f"prediction {name!r}", tensor))
            for name, tensor in outputs.predictions.items()
        }
        self.loss_names = list(outputs.losses)
        self.weighted: list[str] = []  # Those whose total weight is known only at run time.
        self.square: list[str] = []  # Those with as many columns as samples.
        self.sums: dict[str, tf.Tensor] = {}
        self.weights: dict[str, tf.Tensor] = {}
        for name, term in {**outputs.losses, **outputs.metrics}.items():
            self._add_term(name, term if isinstance(term, Loss) else Loss(term))

    def _named_updates(self, names: Mapping[tf.Tensor, str]) -> dict[str, tf.Tensor]:
        """A layer that is applied several times updates its state once, to the mean."""
        values: dict[str, list[tf.Tensor]] = {}
        for variable, value in self.context.updates:
            if variable not in names or not variable.dtype.is_floating:
                raise UserError("context.update takes a float variable as get_variable gave it.")
            if variable.dtype.size < tf.float32.size:
                self.context.notice(
                    f"{names[variable]} is updated in {variable.dtype.name}, where small changes "
                    "vanish. Ask get_variable for it with dtype=tf.float32."
                )
            value = self._outside_control_flow("context.update", tf.convert_to_tensor(value))
            values.setdefault(names[variable], []).append(tf.cast(value, self.dtype))
        return {
            name: tf.add_n(each) / len(each) if each[1:] else each[0]
            for name, each in values.items()
        }

    def _outside_control_flow(self, what: str, tensor: tf.Tensor) -> tf.Tensor:
        if tensor.graph is not tf.compat.v1.get_default_graph():
            raise UserError(f"{what} cannot be used inside tf.cond or a loop. Move that layer out.")
        return tensor

    def _add_term(self, name: str, term: Loss) -> None:
        values = tf.cast(self._per_sample(f"loss or metric {name!r}", term.values), self.dtype)
        if values.shape.rank == 2 and values.shape[0] == values.shape[1]:
            self.square.append(name)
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


def called(
    model: Model, batch: Mapping[str, tf.Tensor], context: Context, getter: Getter, seed: int
) -> Outputs:
    with (
        tf.compat.v1.variable_scope(
            tf.compat.v1.get_variable_scope(),
            custom_getter=getter.get,
            dtype=context.dtype,
            auxiliary_name_scope=False,
        ),
        tf.variable_creator_scope(getter.refuse_other_variables),
        _seeded_python(seed),
        _with_advice(context.dtype),
    ):
        outputs = model.tower(batch, context)
    if not isinstance(outputs, Outputs):
        raise UserError(f"tower() must return towers.Outputs, not {type(outputs).__name__}.")
    return outputs


@contextlib.contextmanager
def _seeded_python(seed: int) -> Iterator[None]:
    """Keras's initialisers draw their seeds from Python's generator when they are made."""
    state = random.getstate()
    random.seed(seed)
    try:
        yield
    finally:
        random.setstate(state)


@contextlib.contextmanager
def _with_advice(dtype: tf.DType) -> Iterator[None]:
    try:
        yield
    except (AttributeError, ImportError, TypeError, ValueError) as error:
        if (
            dtype.size == 2
            and dtype.name in str(error)
            and re.search(r"float(32)?\b", str(error).replace(dtype.name, ""))
        ):
            raise UserError(_MIXED_TYPES.format(dtype.name)) from error
        for words, advice in _ADVICE.items():
            if words in str(error):
                raise UserError(advice) from error
        raise
