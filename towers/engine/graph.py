"""The graph builder: slices a batch over the towers, and calls the model on each."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import tensorflow as tf

from towers.batch import TowerBatch
from towers.context import Context
from towers.convolution.routes import routed_convolutions
from towers.engine.devices import assign_to_device, with_cpu_fallback
from towers.engine.placement import Placement
from towers.engine.slicing import PADDING, Slicing
from towers.engine.summaries import collected_summaries
from towers.engine.tower import Tower
from towers.engine.variables import Variables, VariableSpec
from towers.errors import UserError

if TYPE_CHECKING:
    from towers.model import Model
    from towers.stage import Stage


@dataclass(frozen=True, kw_only=True)
class Plan:
    """All that a graph is built from. `inputs` describes one sample."""

    model: Model
    stage: Stage
    inputs: Mapping[str, tf.TensorSpec]
    num_classes: int = 0
    placement: Placement = field(default_factory=Placement)
    accumulate: int = 1
    precision: str = "float32"
    xla: bool = False
    seed: int = 0
    exact: frozenset[str] = frozenset()  # The float inputs that keep float32.
    has_trained: Callable[[str], bool | None] = field(default=lambda scope: None)
    run_version: int | None = None

    @property
    def slicing(self) -> Slicing:
        host = self.placement.host
        return Slicing(
            self.stage.batch_size, self.placement.towers, self.accumulate, host.count, host.index
        )


class TowerGraph:
    """The model's forward pass on every tower, fed one pass of this host's rows."""

    def __init__(self, plan: Plan, training: bool) -> None:
        self.plan, self.graph = plan, tf.Graph()
        self.variables = Variables(plan.placement)
        self.moved_to_cpu: set[str] = set()
        self.mixes_samples = False  # Whether the model used context.all_sum.
        self.towers: list[Tower] = []
        self.group = plan.placement.tower_group()
        self.graph.seed = plan.seed

        sizes = plan.slicing.tower_sizes
        specs = {**plan.inputs, "key": tf.TensorSpec([], tf.int64), "real": tf.TensorSpec([])}
        with self.graph.as_default(), tf.compat.v1.device(plan.placement.cpu):
            self.inputs = {
                name: tf.compat.v1.placeholder(spec.dtype, [sum(sizes), *spec.shape])
                for name, spec in specs.items()
            }
            self.progress = tf.compat.v1.placeholder(tf.float32, [], "progress")
            self.positions = tf.compat.v1.placeholder(tf.int32, [sum(sizes)], "positions")
            slices = {name: tf.split(tensor, sizes) for name, tensor in self.inputs.items()}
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
        self.averaged = list(first.sums)  # The losses and the metrics.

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
        with self.graph.as_default(), tf.compat.v1.device(choose), tf.name_scope(name_scope):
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
            dtype=tf.as_dtype(plan.precision),
            progress=self.progress,
            keys=batch.pop("key"),
            real=real,
            position=tf.maximum(places, 0),
            all_sum=functools.partial(self._all_sum, index),
            all_gather=functools.partial(self._all_gather, index, places, training),
            has_trained=plan.has_trained,
            run_version=plan.run_version,
        )
        inputs = TowerBatch(batch, context.dtype, plan.exact)
        return Tower(plan.model, inputs, context, functools.partial(self._fetch, index), plan.seed)

    def _all_sum(self, tower: int, tensor: tf.Tensor) -> tf.Tensor:
        self.mixes_samples = True
        return self.group.sum(tower, tf.convert_to_tensor(tensor))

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
        wide = tf.float64 if rows.dtype == tf.float64 else tf.float32
        values = tf.cast(rows, wide if rows.dtype.is_floating else tf.int64)
        whole = self._all_sum(tower, tf.math.unsorted_segment_sum(values, places, size))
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


def is_random(op: tf.Operation) -> bool:
    """Every op with a generator of its own has two seeds. A cond or a loop may hold one."""

    def holds_one(node: tf.compat.v1.NodeDef) -> bool:
        called = (op.graph._get_function(a.func.name) for a in node.attr.values() if a.func.name)
        inner = (each for body in called for each in body.cached_definition.node_def)
        return "seed2" in node.attr or any(map(holds_one, inner))

    return op.op_def.is_stateful and holds_one(op.node_def)


def _is_compilable(node: tf.compat.v1.NodeDef) -> bool:
    """XLA can neither reach a variable on another device nor run these collectives."""
    return not any(word in node.op for word in ("Collective", "Var", "Placeholder"))
