"""The one object that says where towers and variables live, and how towers' results meet."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import tensorflow as tf

from towers.engine.collectives import Group
from towers.engine.gradients import Gradient, average_gradients
from towers.engine.ordered_sums import OrderedGroup
from towers.engine.slicing import devices_of_towers
from towers.internals.cpu import usable_cores
from towers.internals.tensorflow_names import op_determinism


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

    There is one on /cpu:0 of each host, or, when `mirrored`, one on each device.

    With `shards`, the graph has that many towers however many devices there are, and nothing that
    follows the hardware may decide how a result is rounded.
    """

    towers: int = 1  # The devices on each host, which users know as towers.
    device_type: str = "cpu"
    mirrored: bool = False
    host: Host = Host()
    shards: int | None = None
    shard_threads: int = 1  # Within each op of a shard.
    cores: int | None = None  # Of each CPU device. By default, they share out the machine's.
    optimizes: bool = True  # For a graph that runs once or twice, that takes longer than it saves.
    tf32: bool = True  # Whether GPUs may round the factors of float32 products to three digits.

    @property
    def cpu(self) -> str:
        return f"{self.host.prefix}/device:CPU:0"

    @property
    def devices(self) -> list[str]:
        # Logical towers start at 1, so that transfers to /cpu:0 are as real as a GPU's.
        first = 0 if self.device_type == "gpu" else 1
        kind = f"{self.host.prefix}/device:{self.device_type.upper()}"
        return [f"{kind}:{first + tower}" for tower in range(self.towers)]

    @property
    def homes(self) -> list[str]:
        return self.devices if self.mirrored else [self.cpu]

    @property
    def tower_devices(self) -> list[str]:
        own = devices_of_towers(self.towers, self.host.count, self.host.index, self.shards)
        return [self.devices[number] for number in own.values()]

    @property
    def cores_a_device(self) -> int:
        return self.cores or -(-usable_cores() // self.towers)

    def home_of(self, tower: int) -> int:
        return self.devices.index(self.tower_devices[tower]) if self.mirrored else 0

    def tower_group(self) -> Group | OrderedGroup:
        """For the default graph."""
        if self.shards:
            return OrderedGroup(self.tower_devices, self.cpu, self.host_group(), self.host.index)
        return Group(1, self.host.count * self.towers)

    def host_group(self) -> Group:
        return Group(2, self.host.count)

    def reduce(self, shares: Sequence[Mapping[str, Gradient]]) -> list[dict[str, tf.Tensor]]:
        """Add up what all towers of all hosts contribute; each home gets the dense totals."""
        names, local = list(shares[0]), [list(share.values()) for share in shares]
        towers = self.tower_group()
        if isinstance(towers, OrderedGroup):
            # Every home takes these totals, and has nothing more to add.
            group, local = Group(0, 1), [towers.totals(local)] * len(self.homes)
        elif self.mirrored:
            group = towers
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
        if self.shards:
            # How an op rounds depends on how many threads share it. Several ops still run at once.
            config.intra_op_parallelism_threads = self.shard_threads
            # These two regroup and fuse ops, by which of them are on one device.
            rewrites = config.graph_options.rewrite_options
            rewrites.arithmetic_optimization = rewrites.remapping = rewrites.OFF
        elif not on_gpus and (self.towers > 1 or self.cores):
            # Towers that keep to their share of the cores do not wait for each other's threads.
            config.intra_op_parallelism_threads = self.cores_a_device
        if not self.optimizes:
            config.graph_options.rewrite_options.disable_meta_optimizer = True
            config.graph_options.optimizer_options.opt_level = tf.compat.v1.OptimizerOptions.L0
        config.gpu_options.allow_growth = True
        if on_gpus:  # A session with a config of its own would ignore `set_visible_devices`.
            numbers = [gpu.name.rpartition(":")[2] for gpu in tf.config.get_visible_devices("GPU")]
            config.gpu_options.visible_device_list = ",".join(numbers)
        if self.towers * self.host.count > 1:
            # Not the collectives' own time-out, whose every use leaves a thread asleep.
            config.operation_timeout_in_ms = math.ceil(self.host.timeout * 1000)
        if self.host.count > 1:
            config.experimental.collective_group_leader = self.host.leader
            config.device_filters.append(self.host.prefix)
        return config

    @contextlib.contextmanager
    def gpu_arithmetic(self) -> Iterator[None]:
        """TensorFlow has these switches only for the whole process. Build and run within this."""
        switches = tf.config.experimental
        with contextlib.ExitStack() as stack:
            if not self.tf32 and switches.tensor_float_32_execution_enabled():
                switches.enable_tensor_float_32_execution(False)
                stack.callback(switches.enable_tensor_float_32_execution, True)
            if self.shards and self.device_type == "gpu":
                stack.enter_context(op_determinism())
            yield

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


ONCE = Placement(optimizes=False)
