"""The one object that says where towers and variables live, and how towers' results meet."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import tensorflow as tf

from towers.cpu import usable_cores
from towers.engine.collectives import Group
from towers.engine.gradients import Gradient, average_gradients


@dataclass(frozen=True, kw_only=True)
class Host:
    """This process's place in a cluster. The default is a process on its own."""

    index: int = 0
    count: int = 1
    prefix: str = ""  # Of its devices' names: "/job:worker/replica:0/task:1".
    target: str = ""  # Of its server, for sessions.
    leader: str = ""  # The prefix of the host that forms groups.
    timeout: float = 600.0  # Seconds that a step may take, if it involves other towers.


@dataclass(frozen=True, kw_only=True)
class Placement:
    """A *home* holds a copy of all variables and optimiser state, and applies the step.

    There is one on /cpu:0 of each host, or, when `mirrored`, one on each tower.
    """

    towers: int = 1
    device_type: str = "cpu"
    mirrored: bool = False
    host: Host = Host()

    @property
    def cpu(self) -> str:
        return f"{self.host.prefix}/device:CPU:0"

    @property
    def tower_devices(self) -> list[str]:
        # Logical towers start at 1, so that transfers to /cpu:0 are as real as a GPU's.
        first = 0 if self.device_type == "gpu" else 1
        kind = f"{self.host.prefix}/device:{self.device_type.upper()}"
        return [f"{kind}:{first + tower}" for tower in range(self.towers)]

    @property
    def homes(self) -> list[str]:
        return self.tower_devices if self.mirrored else [self.cpu]

    def home_of(self, tower: int) -> int:
        return tower if self.mirrored else 0

    def tower_group(self) -> Group:
        return Group(1, self.host.count * self.towers)

    def host_group(self) -> Group:
        return Group(2, self.host.count)

    def reduce(self, shares: Sequence[Mapping[str, Gradient]]) -> list[dict[str, tf.Tensor]]:
        """Add up what all towers of all hosts contribute; each home gets the dense totals."""
        names = list(shares[0])
        if self.mirrored:
            group, local = self.tower_group(), [list(share.values()) for share in shares]
        else:
            with tf.compat.v1.device(self.cpu):
                pairs = [[(share[name], name) for name in names] for share in shares]
                averaged = average_gradients(pairs, prescaled=True)
            group, local = self.host_group(), [[gradient for gradient, _ in averaged]]
        hint = "nccl" if self.mirrored and self.device_type == "gpu" else "ring"
        totals = []
        for home, device in enumerate(self.homes):
            with tf.compat.v1.device(device):
                dense = [tf.convert_to_tensor(value) for value in local[home]]
                totals.append(dict(zip(names, group.sum_packed(home, dense, hint), strict=True)))
        return totals

    def session_config(self) -> tf.compat.v1.ConfigProto:
        on_gpus = self.device_type == "gpu"
        config = tf.compat.v1.ConfigProto(
            # Other GPUs are left alone, or TensorFlow would take memory on each.
            device_count={"CPU": 1 if on_gpus else self.towers + 1, "GPU": self.towers * on_gpus},
            allow_soft_placement=False,
            isolate_session_state=True,
            # A thread keeps the kernels that it has used, each made for a number of threads. A
            # cluster's server has one such number, and refuses this.
            use_per_session_threads=self.host.count == 1,
        )
        if not on_gpus and self.towers > 1:
            # Towers that keep to their share of the cores do not wait for each other's threads.
            config.intra_op_parallelism_threads = -(-usable_cores() // self.towers)
        config.gpu_options.allow_growth = True
        if self.towers * self.host.count > 1:
            # Not the collectives' own time-out, whose every use leaves a thread asleep.
            config.operation_timeout_in_ms = math.ceil(self.host.timeout * 1000)
        if self.host.count > 1:
            config.experimental.collective_group_leader = self.host.leader
            config.device_filters.append(self.host.prefix)
        return config

    def run_options(self, trace: bool = False) -> tf.compat.v1.RunOptions:
        options = tf.compat.v1.RunOptions(output_partition_graphs=trace)
        if trace:
            options.trace_level = options.FULL_TRACE
        if self.host.count > 1:
            # Makes the hosts agree on step ids, without which their collectives never meet.
            options.experimental.collective_graph_key = 1
        return options

    def session(self, graph: tf.Graph) -> tf.compat.v1.Session:
        return tf.compat.v1.Session(self.host.target, graph, self.session_config())
