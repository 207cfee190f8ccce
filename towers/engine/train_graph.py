"""Turns the towers' losses into gradients, and their average into train ops."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import tensorflow as tf

from towers.config.scopes import names_of
from towers.engine.gradients import Gradient
from towers.engine.graph import Plan, TowerGraph
from towers.engine.loss_scaling import LossScaling, NoLossScaling
from towers.engine.objectives import check_objective, updated_by
from towers.engine.op_search import ancestors, is_random
from towers.engine.train_op import TrainOp
from towers.engine.variables import ACCUMULATED, OPTIMIZER, VariableSpec
from towers.errors import UserError
from towers.internals.tensorflow_names import run_after

if TYPE_CHECKING:
    from towers.stage import Turn

# What towers add up shares one dictionary, and these prefixes tell its parts apart.
_GRADIENT, _UPDATE, _REPORT, _STOP, _RATE = "gradient/", "update/", "report/", "stop", "rate"
_SAMPLES = "samples"


class TrainGraph(TowerGraph):
    """The towers, and the ops of each of the stage's turns. Most stages have one."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan, training=True)
        check_objective(self)
        self.trainable = [name for name, spec in self.variables.specs.items() if spec.trainable]
        dtype = self.towers[0].dtype
        with self.graph.as_default(), tf.compat.v1.device(plan.placement.cpu):
            # These two are summed with the gradients. So all hosts use the first one's rate, and
            # learn at the same step that one wants to stop.
            self.rate, self.stop = (
                tf.compat.v1.placeholder_with_default(tf.zeros([], dtype), []) for _ in range(2)
            )
            self.measures_updates = tf.compat.v1.placeholder_with_default(False, [])
            # Over several passes the total weights must be known first, so they are fed.
            weighted = self.towers[0].weighted if plan.accumulate > 1 else []
            self.total_weights = {name: tf.compat.v1.placeholder(dtype, []) for name in weighted}

        made: dict[Turn, TurnOps] = {}
        for turn in dict.fromkeys(plan.stage.each_turn):
            own = f"turn_{len(made)}/" if made else ""
            made[turn] = TurnOps(self, turn, f"{OPTIMIZER}{plan.stage.name}/{own}")
        self.turns = [made[turn] for turn in plan.stage.each_turn]
        self.trained = [name for name in self.trainable if plan.stage.trains(name)]
        self.reached = [
            name for name in self.trained if any(name in t.gradients for t in self.turns)
        ]
        self.written = sorted({name for turn in self.turns for name in turn.written})
        if len(made) == 1:
            self._queue_shards(self.turns[0])
        self.finish()

    def reusable_bytes(self) -> int:
        """Of what `context.reusable` marks for a sample; 0 if anything that changes feeds it."""
        tower = self.towers[0]
        changing = {tower.values[name] for name in (*self.trained, *tower.updates)}
        changing |= {self.inputs["key"], self.inputs["real"], self.progress, self.positions}
        seen = ancestors(tower.context.reusables)
        if seen & (changing | self.all_sums) or any(is_random(tensor.op) for tensor in seen):
            return 0
        return sum(t.shape[1:].num_elements() * t.dtype.size for t in tower.context.reusables)

    def _queue_shards(self, turn: TurnOps) -> None:
        """To save memory, a device starts only as many of its shards as it can work on at once.

        That cannot be done if a shard has to hear from the others after it has begun to compute.
        """
        placement, first = self.plan.placement, self.towers[0]
        at_once = placement.cores_a_device if placement.device_type == "cpu" else 1
        devices, trained = placement.tower_devices, {first.values[name] for name in self.reached}
        if trained & ancestors([*self.all_sums, *(first.weights[n] for n in first.weighted)]):
            return
        for earlier, tower in enumerate(self.towers[at_once:]):
            if devices[earlier] == devices[earlier + at_once]:
                with self.on_tower(earlier):
                    done = tf.group(list(turn.shares[earlier].values()))
                for name in self.reached:
                    run_after(tower.values[name].op, done)


class TurnOps:
    """One objective's step: run `accumulate_op` on every pass but the last, `train_op` on that."""

    def __init__(self, graph: TrainGraph, turn: Turn, state_scope: str) -> None:
        self._graph, self._turn, self._stage = graph, turn, graph.plan.stage
        self.losses = names_of(turn.loss) or tuple(graph.loss_names)
        self.updated = updated_by(graph, turn)
        self.pass_weights: list[dict[str, tf.Tensor]] = []
        scaling = LossScaling if graph.plan.precision == "float16" else NoLossScaling
        self._scaling = scaling(graph, state_scope)

        self.shares = [self._share_of_step(index) for index in range(len(graph.towers))]
        with graph.graph.as_default():
            totals = graph.plan.placement.reduce(self.shares)
        self.accumulate_op, self.train_op, train_ops, overflows = [], [], [], []
        for home in range(len(totals)):
            with graph.on_home(home):
                totals[home], accumulate_op, reset_op = self._accumulate(totals[home], home)
                totals[home] |= {
                    _GRADIENT + name: self._scaling.unscaled(gradient, home)
                    for name, gradient in _part(totals[home], _GRADIENT).items()
                }
                train_op = TrainOp(
                    self._stage,
                    graph.variables,
                    home,
                    scope=state_scope,
                    gradients=_part(totals[home], _GRADIENT),
                    updates=_part(totals[home], _UPDATE),
                    loss=totals[home][_REPORT + "loss"],
                    rate=totals[home][_RATE],
                    after=list(totals[home].values()),
                )
                loss = totals[home][_REPORT + "loss"]
                overflows.append(self._scaling.adjust(home, loss, train_op.finite))
            train_ops.append(train_op)
            self.accumulate_op.append(accumulate_op)
            self.train_op += [train_op.op, reset_op, overflows[-1].op]

        first, total = train_ops[0], totals[0]
        self.written, self.overflowed = first.written | self._scaling.written, overflows[0]
        results = _part(total, _GRADIENT), _part(total, _REPORT), first.norm, first.finite
        # Fetching a result runs every home's collectives, or those of the first would hang.
        with graph.on_home(0), tf.control_dependencies([tf.group(totals[1:])]):
            results = tf.nest.map_structure(tf.identity, results)
            self.stops = tf.identity(total[_STOP])
            self.sample_losses = tf.identity(total.get(_SAMPLES, total[_STOP]))
        self.gradients, self.report, self.gradient_norm, self.finite = results
        with graph.on_home(0):
            self.norms = first.norms(list(self.gradients), graph.measures_updates)

    def _share_of_step(self, index: int) -> dict[str, Gradient]:
        """One tower's gradients, updates and losses, scaled so that all shares add up."""
        graph, stage, trains = self._graph, self._stage, self._turn.trains
        tower, trained = graph.towers[index], list(filter(trains, graph.trainable))
        with graph.on_tower(index):
            real = tower.context.real
            samples = graph.plan.slicing.tower_sizes[index] if real is None else tf.reduce_sum(real)
            share = tf.cast(samples, tower.dtype) / stage.batch_size
            means = self._shares_of_means(index)
            terms = [means[name] for name in self.losses]
            loss = tf.add_n(terms + [share * penalty for penalty in tower.penalties])
            values = [tower.values.get(name) for name in trained]
            if None in values:
                raise UserError(f"Tower {index} does not use all of tower 0's variables.")
            scaled = self._scaling.scaled(loss, graph.plan.placement.home_of(index))
            draws = len(tower.context.draws)
            gradients = dict(zip(trained, tf.gradients(scaled, values), strict=True))
            if len(tower.context.draws) != draws:
                raise UserError(
                    "The backward pass draws other random numbers than the forward pass, as under "
                    "tf.recompute_grad. Use towers.layers.recompute(f, context)."
                )
            gradients = {name: value for name, value in gradients.items() if value is not None}
            if not gradients:
                raise UserError(
                    f"Stage {stage.name!r} has no gradient: its loss depends on none of the "
                    "variables that it trains. Check its loss and scopes, and any stop_gradient."
                )
            is_whole = real is None and samples == stage.batch_size
            is_first = index == graph.plan.placement.host.index == 0
            with tf.control_dependencies(tower.effects):  # A failed assert prevents the step.
                stop = tf.identity(graph.stop)
            return {
                **{_GRADIENT + name: gradient for name, gradient in gradients.items()},
                **{
                    _UPDATE + name: value if is_whole else tf.math.multiply_no_nan(value, share)
                    for name, value in tower.updates.items()
                    if name in self.updated
                },
                **{_REPORT + name: value for name, value in {**means, "loss": loss}.items()},
                **({_SAMPLES: self._sample_losses(index)} if stage.losses_every else {}),
                _STOP: stop,
                _RATE: tf.identity(graph.rate) if is_first else tf.zeros([], tower.dtype),
            }

    def _sample_losses(self, index: int) -> tf.Tensor:
        """Each sample's own, in its row of the global batch."""
        tower = self._graph.towers[index]
        own = [tf.math.divide_no_nan(tower.sums[n], tower.weights[n]) for n in self.losses]
        size = self._stage.batch_size
        return tf.math.unsorted_segment_sum(tf.add_n(own), tower.context.position, size)

    def _shares_of_means(self, index: int) -> dict[str, tf.Tensor]:
        """For the turn's losses and the metrics: this tower's sum over the global weight."""
        graph, tower = self._graph, self._graph.towers[index]
        unused = set(tower.loss_names) - set(self.losses)
        self.pass_weights.append({})
        means = {}
        for name in (name for name in tower.sums if name not in unused):
            total = tf.constant(self._stage.batch_size, tower.dtype)
            if name in tower.weighted:
                total = graph.group.sum(index, tf.reduce_sum(tower.weights[name]))
                self.pass_weights[index][name] = total
            total = graph.total_weights.get(name, total)
            means[name] = tf.math.divide_no_nan(tf.reduce_sum(tower.sums[name]), total)
        return means

    def _accumulate(
        self, total: dict[str, tf.Tensor], home: int
    ) -> tuple[dict[str, tf.Tensor], tf.Operation, tf.Operation]:
        """The totals of all passes, an op that adds this pass to them, and one that resets."""
        variables = self._graph.variables
        if self._graph.plan.accumulate == 1:
            return total, tf.no_op(), tf.no_op()
        sums, adds, resets = {}, [], []
        for name, value in total.items():
            spec = VariableSpec(ACCUMULATED + name, tuple(value.shape), value.dtype)
            earlier = variables.get(spec, home)
            adds.append(earlier.assign_add(value, read_value=False))
            sums[name] = variables.value(spec.name, home) + value
            with tf.control_dependencies([sums[name]]):
                resets.append(earlier.assign(tf.zeros_like(value), read_value=False))
        return sums, tf.group(adds), tf.group(resets)


def _part(total: Mapping[str, tf.Tensor], prefix: str) -> dict[str, tf.Tensor]:
    return {name[len(prefix) :]: value for name, value in total.items() if name.startswith(prefix)}
