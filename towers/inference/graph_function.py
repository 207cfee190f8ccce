"""Runs a function of tensors on arrays, in a CPU session of its own."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack

import numpy as np
import tensorflow as tf

from towers.engine.placement import Placement
from towers.tasks.base import Tensors

PICTURES = "pictures"  # This input may have any shape. Of the others, only the first axis may vary.


class GraphFunction:
    """The first call builds the graph, for the types of its arrays. It is safe on many threads."""

    def __init__(
        self, build: Callable[[Tensors], Tensors], owner: ExitStack, channels: int | None = None
    ) -> None:
        self._build, self._owner, self._lock = build, owner, threading.Lock()
        self._pictures, self._inputs = [None, None, None, channels], dict[str, tf.Tensor]()

    def __call__(self, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        with self._lock:
            if not self._inputs:
                self._start(arrays)
        feeds = {tensor: arrays[name] for name, tensor in self._inputs.items()}
        return dict(self._session.run(self._outputs, feeds))

    def _start(self, arrays: Mapping[str, np.ndarray]) -> None:
        with tf.Graph().as_default() as graph:
            inputs = {
                name: tf.compat.v1.placeholder(
                    rows.dtype, self._pictures if name == PICTURES else [None, *rows.shape[1:]]
                )
                for name, rows in arrays.items()
            }
            self._outputs = self._build(inputs)
        self._session, self._inputs = Placement().session(graph), inputs
        self._owner.callback(self._session.close)
