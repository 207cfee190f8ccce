"""A graph's variables: one copy at each home, loaded from and read into NumPy arrays."""

from __future__ import annotations

import contextlib
import hashlib
import zlib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from towers.engine.placement import ONCE, Placement
from towers.errors import UserError

State = dict[str, np.ndarray]

# Scopes of the state that is kept beside the model's own variables.
RESERVED_SCOPES = OPTIMIZER, AVERAGE, ACCUMULATED = "optimizer/", "average/", "accumulated/"


@dataclass(frozen=True)
class VariableSpec:
    name: str
    shape: tuple[int, ...]
    dtype: tf.DType
    initializer: Any = 0  # A value, or a function of shape and dtype.
    trainable: bool = False


class Variables:
    """Every variable is loaded through a placeholder, so all homes and hosts start equal."""

    def __init__(self, placement: Placement) -> None:
        self.specs: dict[str, VariableSpec] = {}
        self._placement = placement
        self._copies: dict[str, dict[int, tf.Variable]] = {}
        self._inputs: dict[str, tf.Tensor] = {}
        self._reads: dict[tuple[str, int], tf.Tensor] = {}

    def get(self, spec: VariableSpec, home: int) -> tf.Variable:
        """The copy at `home`. The caller's device scope places it when it is first asked for."""
        if spec.name not in self.specs:
            self.specs[spec.name], self._copies[spec.name] = spec, {}
            with tf.init_scope(), tf.compat.v1.device(self._placement.cpu):
                self._inputs[spec.name] = tf.compat.v1.placeholder(spec.dtype, spec.shape)
        copies = self._copies[spec.name]
        if home not in copies:
            with tf.init_scope(), tf.name_scope(f"home_{home}/"):
                copies[home] = tf.compat.v1.Variable(
                    self._inputs[spec.name],
                    trainable=False,
                    collections=[],
                    name=spec.name,
                    use_resource=True,
                )
                with tf.compat.v1.device(copies[home].device):
                    self._reads[spec.name, home] = tf.raw_ops.ReadVariableOp(
                        resource=copies[home].handle, dtype=spec.dtype
                    )
        return copies[home]

    def value(self, name: str, home: int) -> tf.Tensor:
        """The step's one read of a variable, which all towers of that home share."""
        return self._reads[name, home]

    def values(self, names: Collection[str]) -> set[tf.Tensor]:
        """The reads of these variables at every home."""
        return {read for (name, _), read in self._reads.items() if name in names}

    def load(self, session: tf.compat.v1.Session, state: Mapping[str, np.ndarray]) -> None:
        for name, spec in self.specs.items():
            if np.shape(state[name]) != spec.shape:
                raise UserError(
                    f"The stored {name} has shape {np.shape(state[name])}, but the model now asks "
                    f"for {spec.shape}. Restore the model's code and options, or start a new run."
                )
        session.run(
            [copy.initializer for copies in self._copies.values() for copy in copies.values()],
            {placeholder: state[name] for name, placeholder in self._inputs.items()},
        )

    def read(self, session: tf.compat.v1.Session, names: Iterable[str], home: int = 0) -> State:
        values = session.run({name: self._reads[name, home] for name in names})
        return {name: np.asarray(value) for name, value in values.items()}


def checksum(state: Mapping[str, np.ndarray]) -> str:
    """As exports store it."""
    return f"{sum(zlib.crc32(value.tobytes()) for value in state.values()):x}"


def digest(state: Mapping[str, np.ndarray]) -> str:
    """The SHA-256 of each array's name and bytes, in the order of the names."""
    found = hashlib.sha256()
    for name in sorted(state):
        found.update(name.encode() + b"\0" + state[name].tobytes())
    return found.hexdigest()


def initial_values(specs: Iterable[VariableSpec], seed: int) -> State:
    with contextlib.closing(Initializers(seed)) as initializers:
        return initializers.draw(specs)


class Initializers:
    """They run in a graph of their own, where no tower count can shift their seeds."""

    def __init__(self, seed: int) -> None:
        self._session = ONCE.session(tf.Graph())
        self._session.graph.seed, self.close = seed, self._session.close

    def draw(self, specs: Iterable[VariableSpec]) -> State:
        """A value depends on all that were asked for before it, in this call or an earlier one."""
        with self._session.graph.as_default():
            values = {spec.name: _initial_value(spec) for spec in specs}
        drawn = self._session.run(values) if values else {}
        return {name: np.asarray(value) for name, value in drawn.items()}


def _initial_value(spec: VariableSpec) -> tf.Tensor:
    if not callable(spec.initializer):
        return tf.broadcast_to(tf.constant(spec.initializer, spec.dtype), spec.shape)
    # Drawn in float32 at every precision, so that precision does not change the start.
    drawn_as = tf.float32 if spec.dtype.is_floating else spec.dtype
    return tf.cast(spec.initializer(list(spec.shape), dtype=drawn_as), spec.dtype)
