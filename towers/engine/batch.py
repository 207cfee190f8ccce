"""A batch as the model sees it. An input's name gives its role, and that gives its type."""

from __future__ import annotations

from collections.abc import Mapping

import tensorflow as tf

from towers.errors import UserError

NO_INDEX = -1  # The place of a sample that is of no split.
# What a net starts from, or weighs by. Any other float may be a target, which must not be rounded.
_ACTIVATIONS = ("image", "features", "has_mask")


class TowerBatch(dict[str, tf.Tensor]):
    """Images travel as bytes and become [0, 1] here. Possible targets keep their digits."""

    def __init__(self, batch: Mapping[str, tf.Tensor], dtype: tf.DType) -> None:
        super().__init__(batch)
        for name, tensor in batch.items():
            if name == "image" and tensor.dtype == tf.uint8:
                self[name] = tf.cast(tf.cast(tensor, tf.float32) / 255, dtype)
            elif name == "image" or tensor.dtype.is_floating:
                is_kept = name not in _ACTIVATIONS and dtype.size < tf.float32.size
                self[name] = tf.cast(tensor, tf.float32 if is_kept else dtype)

    def __missing__(self, name: str) -> tf.Tensor:
        raise UserError(
            f"The model reads batch[{name!r}], but the data has only {', '.join(self)}. "
            "Check the model's task, and that the data suits it. What a transform adds is there "
            "only if context.training."
        )
