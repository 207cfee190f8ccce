"""What `get_variable` does inside a tower: it hands out the tower's own copy of each value."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from towers.engine.variables import RESERVED_SCOPES, VariableSpec
from towers.errors import UserError
from towers.internals.tensorflow_names import is_in_custom_gradient

_KEYS = tf.compat.v1.GraphKeys
_COLLECTIONS = (
    _KEYS.GLOBAL_VARIABLES,
    _KEYS.MODEL_VARIABLES,
    _KEYS.TRAINABLE_VARIABLES,
    _KEYS.REGULARIZATION_LOSSES,
    _KEYS.UPDATE_OPS,
)


class Getter:
    """`fetch` supplies each variable's value, and floats are stored as `dtype`.

    slim and its users look variables up in the graph's collections, so while a tower is built
    those hold that tower's copies and nothing else.
    """

    def __init__(self, fetch: Callable[[VariableSpec], tf.Tensor], dtype: tf.DType) -> None:
        self.values: dict[str, tf.Tensor] = {}  # Gradients are taken with respect to these.
        self.names: dict[tf.Tensor, str] = {}  # Of all that was handed out.
        self._fetch, self._dtype, self._fetching = fetch, dtype, False
        self._cast: dict[tuple[str, tf.DType], tf.Tensor] = {}
        self._graph = tf.compat.v1.get_default_graph()
        for key in _COLLECTIONS:
            self._graph.clear_collection(key)

    def get(self, getter: Any, name: str, **request: Any) -> tf.Tensor:
        self._check_request(name, request)
        dtype = tf.as_dtype(request.get("dtype") or self._dtype).base_dtype
        if tf.executing_eagerly():
            if name not in self.values:
                self.values[name] = self._fetch(self._spec(name, dtype, request))
            return tf.cast(self.values[name], dtype)
        # The caller may be inside a tf.cond or a loop, whose tensors cannot be used outside.
        with self._graph.as_default(), self._graph.control_dependencies(None):
            if name not in self.values:
                self._add(self._spec(name, dtype, request), request)
            if (name, dtype) not in self._cast:
                tensor = self._cast[name, dtype] = tf.cast(self.values[name], dtype)
                self.names[tensor] = name
                self._graph.add_to_collection(_KEYS.GLOBAL_VARIABLES, tensor)
        return self._cast[name, dtype]

    def refuse_other_variables(self, create: Callable[..., Any], **arguments: Any) -> Any:
        if not self._fetching:
            raise UserError(
                f"tower() made the variable {arguments.get('name') or ''} with tf.Variable, which "
                "would give each tower its own. Use slim or tf.compat.v1.get_variable; for Keras "
                "layers, use towers.KerasModel."
            )
        return create(**arguments)

    def _add(self, spec: VariableSpec, request: Mapping[str, Any]) -> None:
        self._fetching = True
        fetched = self._fetch(spec)
        self._fetching = False
        with self._graph.name_scope(None):  # Named like the variable, for code that filters on it.
            value = self.values[spec.name] = tf.identity(fetched, spec.name)
        self._graph.add_to_collection(_KEYS.MODEL_VARIABLES, value)
        if spec.trainable:
            self._graph.add_to_collection(_KEYS.TRAINABLE_VARIABLES, value)
        regularizer = request.get("regularizer")
        if regularizer and (penalty := regularizer(value)) is not None:
            self._graph.add_to_collection(_KEYS.REGULARIZATION_LOSSES, penalty)

    def _check_request(self, name: str, request: Mapping[str, Any]) -> None:
        reuse, known = request.get("reuse"), self.values.get(name)
        problem = ""
        if is_in_custom_gradient():
            problem = (
                "is asked for inside tf.recompute_grad or tf.custom_gradient, which would lose its "
                "gradient. Use towers.layers.recompute(f, context), or pass it as an argument"
            )
        elif known is not None and not reuse:
            problem = "exists already. Give each layer its own scope, or pass reuse=True"
        elif known is not None and not known.shape.is_compatible_with(request.get("shape")):
            problem = f"has the shape {known.shape}, so it cannot be reused as {request['shape']}"
        elif known is None and reuse is True:
            problem = "does not exist, so it cannot be reused. Check the scope's name"
        elif name.startswith(RESERVED_SCOPES):
            problem = "is in a scope that checkpoints use for their own state. Rename that scope"
        elif name == _KEYS.GLOBAL_STEP:
            problem = "would never advance. Use context.progress"
        elif request.get("constraint"):
            problem = "has a constraint, which no stage applies. Apply it to the value in tower()"
        if problem:
            raise UserError(f"The variable {name} {problem}.")

    def _spec(self, name: str, dtype: tf.DType, request: Mapping[str, Any]) -> VariableSpec:
        initializer, shape = request.get("initializer"), request.get("shape")
        if initializer is None:
            initializer = tf.compat.v1.glorot_uniform_initializer() if dtype.is_floating else 0
        elif isinstance(initializer, type):
            initializer = initializer()
        elif not callable(initializer):
            initializer = tf.get_static_value(initializer)
            if shape is None and initializer is not None:
                shape = np.shape(initializer)
        if initializer is None or shape is None or not tf.TensorShape(shape).is_fully_defined():
            raise UserError(
                f"The variable {name} needs a fixed shape, and an initializer that is a constant "
                "or a function, such as tf.compat.v1.random_normal_initializer()."
            )
        return VariableSpec(
            name,
            tuple(tf.TensorShape(shape).as_list()),
            self._dtype if dtype.is_floating else dtype,
            initializer,
            trainable=dtype.is_floating and request.get("trainable") is not False,
        )
