"""A loop over a batch's rows that, unlike `tf.map_fn`, also converts to ONNX."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import tensorflow as tf


def each_row(
    function: Callable[[list[tf.Tensor]], list[tf.Tensor]],
    tensors: Sequence[tf.Tensor],
    dtype: tf.DType,
) -> list[tf.Tensor]:
    """Calls `function` on batches of one. Its results have `dtype`, and fixed shapes."""
    if tensors[0].shape[0] == 1:
        return function(list(tensors))
    shapes: list[tf.TensorShape] = []

    def step(row: tf.Tensor, done: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        results = function([tf.gather(each, tf.reshape(row, [1])) for each in tensors])
        shapes[:] = [each.shape[1:] for each in results]
        return row + 1, tf.concat([done, *(tf.reshape(each, [-1]) for each in results)], 0)

    count, first = tf.shape(tensors[0])[0], (tf.constant(0), tf.zeros([1], dtype))
    invariants = tf.TensorShape([]), tf.TensorShape([None])
    _, done = tf.while_loop(lambda row, _: row < count, step, first, invariants, 1)
    sizes = [shape.num_elements() for shape in shapes]
    parts = tf.split(tf.reshape(done[1:], [-1, sum(sizes)]), sizes, 1)
    return [tf.reshape(part, [-1, *shape]) for part, shape in zip(parts, shapes, strict=True)]
