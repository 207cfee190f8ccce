"""Sums that every member of a group of devices receives, on TensorFlow's collective ops."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

import tensorflow as tf

from towers.errors import UserError
from towers.internals.custom_gradients import detached, shaped_like, with_gradient

# A server remembers instance keys for as long as it lives, so no two graphs may share one.
# Hosts build the same graphs in the same order, and so draw the same keys.
_instance_keys = itertools.count(1)

# Tensors are packed up to this size: large enough to hide latency, small enough that the last
# layers' gradients travel while the first layers' are still being computed.
_PACK_BYTES = 4 << 20

UNEQUAL_CALLS = (
    "The towers call context.all_sum differently. Every tower must call it equally often, on the "
    "same shapes: reduce over the samples first."
)


class Group:
    """Devices that sum together, within one graph. The members' nth calls meet."""

    def __init__(self, key: int, size: int) -> None:
        self._key, self.size = key, size
        self._instances: list[int] = []
        self._calls: dict[int, list[tuple[tf.DType, list[int]]]] = {}

    def sum(self, member: int, tensor: tf.Tensor) -> tf.Tensor:
        """A differentiable sum: every member's loss depends on it, so its gradient is one too."""
        total = detached(self._reducer(member, tensor)(tensor))
        return with_gradient(
            total, [tensor], lambda upstream: [self.sum(member, shaped_like(tensor, upstream))]
        )

    def sum_packed(self, member: int, tensors: Sequence[tf.Tensor], hint: str) -> list[tf.Tensor]:
        """Sum many tensors of one type in few collectives, the last tensors first."""
        if self.size == 1:
            return list(tensors)
        if len(tensors) == 1:  # Its shape need not be known.
            return [self._reducer(member, tensors[0], hint)(tensors[0])]
        sums: list[tf.Tensor] = []
        earlier: list[tf.Tensor] = []
        for pack in _packs(tensors[::-1]):
            flat = tf.concat([tf.reshape(tensor, [-1]) for tensor in pack], 0)
            # NCCL deadlocks unless all members launch their collectives in one order.
            with tf.control_dependencies(earlier if hint == "nccl" else []):
                earlier = [self._reducer(member, flat, hint)(flat)]
            parts = tf.split(earlier[0], [tensor.shape.num_elements() for tensor in pack])
            sums += [tf.reshape(part, like.shape) for part, like in zip(parts, pack, strict=True)]
        return sums[::-1]

    def check_calls_match(self, members: int) -> None:
        """Unmatched calls would wait for each other until the time-out."""
        if any(self._calls.get(member) != self._calls.get(0) for member in range(members)):
            raise UserError(UNEQUAL_CALLS)

    def connect(self) -> None:
        """Collectives find each other as they run."""

    def _reducer(
        self, member: int, like: tf.Tensor, hint: str = "ring"
    ) -> Callable[[tf.Tensor], tf.Tensor]:
        calls = self._calls.setdefault(member, [])
        calls.append((like.dtype, like.shape.as_list()))
        if len(calls) > len(self._instances):
            self._instances.append(next(_instance_keys) if self.size > 1 else 0)
        instance = self._instances[len(calls) - 1]

        def reduce(tensor: tf.Tensor) -> tf.Tensor:
            if self.size == 1:
                return tf.identity(tensor)
            return tf.raw_ops.CollectiveReduceV2(
                input=tensor,
                group_size=self.size,
                group_key=self._key,
                instance_key=instance,
                ordering_token=[],
                merge_op="Add",
                final_op="Id",
                communication_hint=hint,
            )

        return reduce


def _packs(tensors: Sequence[tf.Tensor]) -> list[list[tf.Tensor]]:
    packs: list[list[tf.Tensor]] = []
    room = 0
    for tensor in tensors:
        size = tensor.shape.num_elements() * tensor.dtype.size
        if size > room or not packs:
            packs.append([])
            room = _PACK_BYTES
        packs[-1].append(tensor)
        room -= size
    return packs
