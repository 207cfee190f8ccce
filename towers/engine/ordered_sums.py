"""Sums over shards that round alike wherever the shards are: from the first to the last."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from towers.engine.collectives import UNEQUAL_CALLS, Group
from towers.errors import UserError
from towers.internals.custom_gradients import shaped_like, with_gradient
from towers.internals.replacing_ops import replacing_ops
from towers.internals.tensorflow_names import replace_input


class OrderedGroup:
    """Takes the place of a `Group`. `devices` has one entry for each of this host's shards.

    A collective needs a device for each member, so these sums are ordinary additions. But a shard
    asks for a sum before the later ones are built. It gets a stand-in, which `connect` replaces.
    """

    def __init__(self, devices: Sequence[str], cpu: str, hosts: Group, host: int) -> None:
        self._devices, self._cpu, self._hosts, self._host = devices, cpu, hosts, host
        self._graph: tf.Graph = tf.compat.v1.get_default_graph()
        self._calls: dict[int, Iterator[int]] = collections.defaultdict(itertools.count)
        # For each sum: what each member gives, and the op through which it receives the total.
        self._posted: dict[int, list[tuple[tf.Tensor, tf.Operation]]] = {}

    def sum(self, member: int, tensor: tf.Tensor) -> tf.Tensor:
        """A differentiable sum. The members' nth calls meet."""
        if tf.compat.v1.get_default_graph() is not self._graph:
            raise UserError(
                "With shards, context.all_sum and batch norm cannot be used inside tf.cond or a "
                "loop. Move that layer out, or give --shards none."
            )
        received = tf.identity(tf.compat.v1.placeholder(tensor.dtype, tensor.shape))
        self._posted.setdefault(next(self._calls[member]), []).append((tensor, received.op))
        return with_gradient(
            received, [tensor], lambda upstream: [self.sum(member, shaped_like(tensor, upstream))]
        )

    def check_calls_match(self, members: int) -> None:
        for posts in self._posted.values():
            kinds = {(value.dtype, str(value.shape)) for value, _ in posts}
            if len(posts) != members or len(kinds) > 1:
                raise UserError(UNEQUAL_CALLS)

    def connect(self) -> None:
        """Call it once all gradients are built, or they would reach into other shards."""
        for posts in self._posted.values():
            [total] = self.totals([[value] for value, _ in posts])
            for _, receiver in posts:
                replace_input(receiver, total)

    def totals(self, shares: Sequence[Sequence[Any]]) -> list[tf.Tensor]:
        """Each shard gives as many tensors. The running totals pass from host to host."""
        totals: list[tf.Tensor] = []
        for host in range(self._hosts.size):
            if host == self._host:
                totals = self._add_own(totals, shares)
            if self._hosts.size > 1:
                with tf.compat.v1.device(self._cpu), tf.control_dependencies(totals):
                    # Adding -0 changes no number, not even a zero's sign.
                    given = totals if host == self._host else list(map(_minus_zeros, shares[0]))
                    totals = self._hosts.sum_packed(0, given, "ring")
        return totals

    def _add_own(self, totals: list[tf.Tensor], shares: Sequence[Sequence[Any]]) -> list[tf.Tensor]:
        for device, share in zip(self._devices, shares, strict=True):
            with tf.compat.v1.device(device):
                dense = [tf.convert_to_tensor(value) for value in share]
                totals = list(map(tf.add, totals, dense)) if totals else dense
        return totals


def additions_in_order() -> contextlib.AbstractContextManager[None]:
    """AddN starts with whichever buffer happens to be free, so this block makes chains instead."""

    def chain(op: tf.Operation) -> tf.Tensor:
        return functools.reduce(lambda total, term: tf.add_n([total, term]), op.inputs)

    return replacing_ops(("AddN",), lambda op: chain(op) if len(op.inputs) > 2 else None)


def _minus_zeros(like: Any) -> tf.Tensor:
    dense = tf.convert_to_tensor(like)
    return tf.fill(tf.shape(dense), tf.cast(-0.0, dense.dtype))
