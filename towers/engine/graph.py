"""The graph builder: slices a batch over the towers, and calls the model on each."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import tensorflow as tf

from towers.context import Context
from towers.convolution.routes import routed_convolutions
from towers.engine.batch import NO_INDEX, TowerBatch
from towers.engine.devices import assign_to_device, move_colocated_to_cpu, with_cpu_fallback
from towers.engine.feature_store import FeatureStore
from towers.engine.op_search import is_random
from towers.engine.ordered_sums import additions_in_order
from towers.engine.placement import Placement
from towers.engine.slicing import PADDING, Slicing
from towers.engine.summaries import collected_summaries
from towers.engine.tower import Tower
from towers.engine.variables import Variables, VariableSpec
from towers.errors import UserError
from towers.internals.quick_building import quick_building

if TYPE_CHECKING:
    from towers.model import Model
    from towers.stage import Stage


@dataclass(frozen=True, kw_only=True)
class Plan:
    """All that a graph is built from. `inputs` describes one sample."""

    model: Model
    stage: Stage
    inputs: Mapping[str, tf.TensorSpec]
    stages: Sequence[Stage] = ()  # All of the model's.
    num_classes: int = 0
    num_kinds: int = 0
    placement: Placement = field(default_factory=Placement)
    accumulate: int = 1
    precision: str = "float32"
    xla: bool = False
    seed: int = 0
    has_trained: Callable[[str], bool | None] = field(default=lambda scope: None)
    outer_norms: bool = False
    features: FeatureStore | None = None  # Without one, each step computes its frozen features.

    @property
    def slicing(self) -> Slicing:
        devices, host, shards = self.placement.towers, self.placement.host, self.placement.shards
        size = self.stage.batch_size
        return Slicing(size, devices, self.accumulate, host.count, host.index, shards)


class TowerGraph:
    """The model's forward pass on every tower, fed one pass of this host's rows."""

    def __init__(self, plan: Plan, training: bool) -> None:
        self.plan, self.graph = plan, tf.Graph()
        self.variables = Variables(plan.placement)
        self.moved_to_cpu: set[str] = set()
        self.all_sums: set[tf.Tensor] = set()  # What the model got from context.all_sum.
        self.towers: list[Tower] = []
        self.graph.seed = plan.seed

        sizes = plan.slicing.tower_sizes
        specs = {**plan.inputs, "key": tf.TensorSpec([], tf.int64), "real": tf.TensorSpec([])}
        with self.graph.as_default(), tf.compat.v1.device(plan.placement.cpu):
            self.group = plan.placement.tower_group()
            self.inputs = {
                name: tf.compat.v1.placeholder(spec.dtype, [sum(sizes), *spec.shape])
                for name, spec in specs.items()
            }
            self.progress = tf.compat.v1.placeholder(tf.float32, [], "progress")
            self.positions = tf.compat.v1.placeholder(tf.int32, [sum(sizes)], "positions")
            unknown = tf.fill([sum(sizes)], tf.constant(NO_INDEX, tf.int64))
            self.indices = tf.compat.v1.placeholder_with_default(unknown, unknown.shape)
            given = self.inputs | {"index": self.indices}
            slices = {name: tf.split(tensor, sizes) for name, tensor in given.items()}
            positions = tf.split(self.positions, sizes)
        self.summaries: list[tf.Tensor] = []
        for index in range(len(sizes)):
            batch = {name: parts[index] for name, parts in slices.items()}
            with self.on_tower(index), contextlib.ExitStack() as stack:
                if training and index == 0:
                    self.summaries = stack.enter_context(collected_summaries())
                self.towers.append(self._build_tower(index, batch, positions[index], training))
        self.group.check_calls_match(len(sizes))
        self.model_variables = list(self.variables.specs)
        # All towers compute the same, so the first speaks for them.
        first = self.towers[0]
        self.predictions = {name: rows.shape[1:] for name, rows in first.predictions.items()}
        self.loss_names, self.notices = first.loss_names, first.context.notices
        self.mixes_samples = bool(self.all_sums)
        self.effects = [op for tower in self.towers for op in tower.effects]
        self.averaged = list(first.sums)  # The losses and the metrics.
        if not training:
            self.finish()

    def finish(self) -> None:
        """Once every op of the towers is there."""
        self.group.check_calls_match(len(self.towers))
        with self.graph.as_default():
            self.group.connect()
        if self.plan.placement.device_type == "gpu":
            move_colocated_to_cpu(self.graph, self.plan.placement.cpu, self.moved_to_cpu)

    def ops_of(self, tower: int = 0) -> list[tf.Operation]:
        return [op for op in self.graph.get_operations() if op.name.startswith(f"tower_{tower}/")]

    def random_ops(self) -> list[str]:
        """Those whose draws follow the tower and the session, and not the sample."""
        return [op.name for op in self.ops_of() if is_random(op)]

    @contextlib.contextmanager
    def on_tower(self, index: int) -> Iterator[None]:
        placement = self.plan.placement
        home = placement.homes[placement.home_of(index)]
        with (
            self._on(placement.tower_devices[index], home, f"tower_{index}/"),
            routed_convolutions(),
            quick_building(),
        ):
            if self.plan.xla:
                with tf.xla.experimental.jit_scope(_is_compilable):
                    yield
            else:
                yield

    def on_home(self, home: int) -> contextlib.AbstractContextManager[None]:
        device = self.plan.placement.homes[home]
        return self._on(device, device, f"apply_{home}/")

    @contextlib.contextmanager
    def _on(self, device: str, home: str, name_scope: str) -> Iterator[None]:
        pinned = assign_to_device(device, ps_device=home)
        choose = with_cpu_fallback(pinned, self.plan.placement.cpu, self.moved_to_cpu)
        with (
            self.graph.as_default(),
            tf.compat.v1.device(choose),
            tf.name_scope(name_scope),
            additions_in_order() if self.plan.placement.shards else contextlib.nullcontext(),
        ):
            yield

    def _build_tower(
        self, index: int, batch: dict[str, tf.Tensor], position: tf.Tensor, training: bool
    ) -> Tower:
        plan, real = self.plan, batch.pop("real")
        real = real if plan.slicing.padded or not training else None
        places = position if real is None else tf.where(real > 0, position, PADDING)
        context = Context(
            training=training,
            stage=plan.stage,
            num_classes=plan.num_classes,
            num_kinds=plan.num_kinds,
            dtype=tf.as_dtype(plan.precision),
            progress=self.progress,
            keys=batch.pop("key"),
            real=real,
            position=tf.maximum(places, 0),
            all_sum=functools.partial(self._all_sum, index),
            is_only_tower=plan.slicing.all_towers * plan.accumulate == 1,
            all_gather=functools.partial(self._all_gather, index, places, training),
            has_trained=plan.has_trained,
            outer_norms=plan.outer_norms,
        )
        inputs = TowerBatch(batch, context.dtype)
        return Tower(plan.model, inputs, context, functools.partial(self._fetch, index), plan.seed)

    def _all_sum(self, tower: int, tensor: tf.Tensor) -> tf.Tensor:
        # GPUs have no collectives for the narrower types, whose sums would also round badly.
        tensor = tf.convert_to_tensor(tensor)
        total = tf.cast(self.group.sum(tower, _widened(tensor)), tensor.dtype)
        self.all_sums.add(total)
        return total

    def _all_gather(
        self, tower: int, places: tf.Tensor, training: bool, tensor: tf.Tensor
    ) -> tf.Tensor:
        """Each tower puts its rows into a global batch of zeros, and those are summed."""
        rows, size = tf.convert_to_tensor(tensor), self.plan.stage.batch_size
        if self.plan.accumulate > 1:
            raise UserError(
                "context.all_gather needs the whole global batch at once. Leave out --accumulate."
            )
        is_number = rows.dtype.is_floating or rows.dtype.is_integer or rows.dtype.is_bool
        if not (is_number and rows.shape.rank and rows.shape[:1].is_compatible_with(places.shape)):
            raise UserError(
                f"context.all_gather takes numbers with one row a sample, not {rows.dtype.name} "
                f"of shape {rows.shape}."
            )
        whole = self._all_sum(tower, tf.math.unsorted_segment_sum(_widened(rows), places, size))
        if not training:  # The last batch of an evaluation is short.
            whole = whole[: self._all_sum(tower, tf.math.count_nonzero(places >= 0))]
        return tf.cast(whole, rows.dtype)

    def _fetch(self, tower: int, spec: VariableSpec) -> tf.Tensor:
        first = self.variables.specs.get(spec.name)
        if tower > 0 and (first is None or first.shape != spec.shape):
            raise UserError(
                f"Tower {tower} made the variable {spec.name} {spec.shape}, which tower 0 did not. "
                "Every call of tower() must ask for the same variables: keep counters, random "
                "names and the batch size out of their names and shapes."
            )
        home = self.plan.placement.home_of(tower)
        self.variables.get(spec, home)
        return self.variables.value(spec.name, home)


def _widened(tensor: tf.Tensor) -> tf.Tensor:
    if tensor.dtype.is_integer or tensor.dtype.is_bool:
        return tf.cast(tensor, tf.int64)
    return tf.cast(tensor, tf.float32) if tensor.dtype.size < tf.float32.size else tensor


def _is_compilable(node: tf.compat.v1.NodeDef) -> bool:
    """XLA can neither reach a variable on another device nor run these collectives."""
    return not any(word in node.op for word in ("Collective", "Var", "Placeholder"))
