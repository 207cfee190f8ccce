"""The attention of a transformer."""

from __future__ import annotations

import tensorflow as tf
import tf_slim as slim

from towers.errors import UserError

_HIDDEN = -1e4  # Even float16 holds it.


@slim.add_arg_scope
def attention(
    tokens: tf.Tensor, heads: int, seen: tf.Tensor | None = None, scope: str | None = None
) -> tf.Tensor:
    """Self-attention among each sample's tokens, which are [samples, tokens, channels].

    Each head gives `softmax(query @ key.T / sqrt(its channels)) @ value`, and a dense layer mixes
    the heads. The four dense layers are named query, key, value and out. `seen`, which is
    [samples, tokens], is 0 for the tokens that none may attend to.
    """
    channels = tokens.shape[-1] if tokens.shape.rank == 3 else None
    if not channels or heads < 1 or channels % heads:
        raise UserError(
            f"attention got the shape {tokens.shape} and {heads} heads. Give [samples, tokens, "
            "channels], and a number of heads that divides the channels."
        )
    depth = channels // heads
    shape = [tokens.shape[axis] or tf.shape(tokens)[axis] for axis in range(3)]
    rows = tf.reshape(tokens, [-1, channels])

    def by_head(name: str, factor: float = 1) -> tf.Tensor:
        split = tf.reshape(dense(rows, channels, name, factor), [*shape[:2], heads, depth])
        return tf.transpose(split, [0, 2, 1, 3])

    with tf.compat.v1.variable_scope(scope, "Attention"):
        query, key, value = by_head("query", depth**-0.5), by_head("key"), by_head("value")
        likeness = tf.matmul(query, key, transpose_b=True)
        if seen is not None:
            likeness += _HIDDEN * (1 - tf.cast(seen, tokens.dtype))[:, None, None]
        mixed = tf.nn.softmax(likeness) @ value
        mixed = dense(
            tf.reshape(tf.transpose(mixed, [0, 2, 1, 3]), [-1, channels]), channels, "out"
        )
    return tf.reshape(mixed, shape)


def dense(rows: tf.Tensor, channels: int, scope: str, factor: float = 1) -> tf.Tensor:
    """Unlike slim's, it takes nothing from an `arg_scope`."""
    get, zeros = tf.compat.v1.get_variable, tf.compat.v1.zeros_initializer()
    kernel = get(f"{scope}/weights", [rows.shape[-1], channels], rows.dtype)
    outputs = tf.nn.bias_add(rows @ kernel, get(f"{scope}/biases", [channels], rows.dtype, zeros))
    return outputs if factor == 1 else outputs * factor
