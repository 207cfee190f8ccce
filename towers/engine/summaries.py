"""Collects the `tf.summary` calls of a tower, so that the run's own writer can store them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import tensorflow as tf


class _Writer(tf.summary.SummaryWriter):
    """Makes TensorFlow 2's summaries build their ops, which are never run."""

    @property
    def _resource(self) -> tf.Tensor:
        return tf.compat.v1.placeholder(tf.resource, [])

    def flush(self) -> None:
        pass


@contextlib.contextmanager
def collected_summaries() -> Iterator[list[tf.Tensor]]:
    """After the block, the list holds a serialised Summary for each call within it."""
    graph, found = tf.compat.v1.get_default_graph(), list[tf.Tensor]()
    with _Writer().as_default(step=0), tf.summary.record_if(True):
        yield found
    found += graph.get_collection(tf.compat.v1.GraphKeys.SUMMARIES)
    for op in graph.get_operations():
        if op.type == "WriteSummary":
            _, _, tensor, tag, metadata = op.inputs
            found.append(
                tf.raw_ops.TensorSummaryV2(
                    tag=tag, tensor=tensor, serialized_summary_metadata=metadata
                )
            )
