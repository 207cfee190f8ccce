"""Turns the towers' losses into gradients, and their average into one step."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import tensorflow as tf

from towers.engine.gradients import Gradient
from towers.engine.graph import Plan, TowerGraph, is_random
from towers.engine.placement import Placement
from towers.engine.train_op import TrainOp
from towers.engine.variables import ACCUMULATED, OPTIMIZER, VariableSpec
from towers.errors import UserError
from towers.scopes import in_scopes, names_of

# What towers add up shares one dictionary, and these prefixes tell its parts apart.
_GRADIENT, _UPDATE, _REPORT, _STOP = "gradient/", "update/", "report/", "stop"


class TrainGraph(TowerGraph):
    """Run `accumulate_op` on every pass but the last, and `train_op` on that."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan, training=True)
        self._refuse_losses_between_samples()
        self.trained = self._trained_variables()
        dtype = self.towers[0].dtype
        with self.graph.as_default(), tf.compat.v1.device(plan.placement.cpu):
            self.rate = tf.compat.v1.placeholder(dtype, [], "rate")
            # Above 0 if this host wants to stop. It is summed with the gradients, so that all
            # hosts learn of it at the same step.
            self.stop = tf.compat.v1.placeholder(dtype, [], "stop")
            # Over several passes the total weights must be known first, so they are fed.
            weighted = self.towers[0].weighted if plan.accumulate > 1 else []
            self.total_weights = {name: tf.compat.v1.placeholder(dtype, []) for name in weighted}
        self.pass_weights: list[dict[str, tf.Tensor]] = []

        shares = [self._share_of_step(index) for index in range(len(self.towers))]
        with self.graph.as_default():
            totals = plan.placement.reduce(shares)
        self.accumulate_op, self.train_op, optimizers = [], [], []
        for home in range(len(totals)):
            with self.on_home(home):
                totals[home], accumulate_op, reset_op = self._accumulate(totals[home], home)
                optimizer = TrainOp(
                    plan.stage,
                    self.variables,
                    home,
                    scope=f"{OPTIMIZER}{plan.stage.name}/",
                    gradients=_part(totals[home], _GRADIENT),
                    updates=_part(totals[home], _UPDATE),
                    rate=self.rate,
                    after=list(totals[home].values()),
                )
            optimizers.append(optimizer)
            self.accumulate_op.append(accumulate_op)
            self.train_op += [optimizer.op, reset_op]

        first, total = optimizers[0], totals[0]
        self.updated = list(_part(total, _UPDATE))
        self.written = sorted(first.written)
        results = _part(total, _GRADIENT), _part(total, _REPORT), first.norm, first.finite
        # Fetching a result runs every home's collectives, or those of the first would hang.
        with self.on_home(0), tf.control_dependencies([tf.group(totals[1:])]):
            results = tf.nest.map_structure(tf.identity, results)
            self.stops = tf.identity(total[_STOP])
        self.gradients, self.report, self.gradient_norm, self.finite = results

    def reusable_bytes(self) -> int:
        """Of what `context.reusable` marks for a sample; 0 if anything that changes feeds it."""
        tower = self.towers[0]
        changing = {tower.values[name] for name in (*self.trained, *tower.updates)}
        changing |= {self.inputs["key"], self.inputs["real"], self.progress}
        seen, pending = set(), set(tower.context.reusables)
        while pending:
            seen |= pending
            pending = {earlier for tensor in pending for earlier in tensor.op.inputs} - seen
        if seen & changing or any("Collective" in t.op.type or is_random(t.op) for t in seen):
            return 0
        return sum(t.shape[1:].num_elements() * t.dtype.size for t in tower.context.reusables)

    def _refuse_losses_between_samples(self) -> None:
        """[n] less [n, 1] is [n, n]. A second batch size tells that from a chance match."""
        if square := set(self.towers[0].square):
            plan = self.plan
            stage = replace(plan.stage, batch_size=plan.slicing.tower_sizes[0] + 1)
            other = replace(plan, stage=stage, placement=Placement(), accumulate=1, xla=False)
            if square := square & set(TowerGraph(other, training=True).towers[0].square):
                raise UserError(
                    f"The loss or metric {square.pop()!r} has the shape [samples, samples], so it "
                    "pairs each sample with the others on its tower. Usually a [samples, 1] "
                    "tensor has met a [samples] one: squeeze the first."
                )

    def _trained_variables(self) -> list[str]:
        stage = self.plan.stage
        trainable = [name for name, spec in self.variables.specs.items() if spec.trainable]
        for scope in names_of(stage.scopes):
            if not any(in_scopes(name, (scope,)) for name in trainable):
                known = sorted({name.split("/")[0] for name in trainable})
                raise UserError(
                    f"Stage {stage.name!r} trains the scope {scope!r}, which matches no trainable "
                    f"variable. Change its scopes; the model's are: {', '.join(known) or 'none'}."
                )
        return [name for name in trainable if stage.trains(name)]

    def _share_of_step(self, index: int) -> dict[str, Gradient]:
        """One tower's gradients, updates and losses, scaled so that all shares add up."""
        plan, tower, stage = self.plan, self.towers[index], self.plan.stage
        with self.on_tower(index):
            real = tower.context.real
            samples = plan.slicing.tower_sizes[index] if real is None else tf.reduce_sum(real)
            share = tf.cast(samples, tower.dtype) / stage.batch_size
            means = self._shares_of_means(index)
            terms = [means[name] for name in self._stage_losses()]
            loss = tf.add_n(terms + [share * penalty for penalty in tower.penalties])
            values = [tower.values.get(name) for name in self.trained]
            if None in values:
                raise UserError(f"Tower {index} does not use all of tower 0's variables.")
            gradients = dict(zip(self.trained, tf.gradients(loss, values), strict=True))
            gradients = {name: value for name, value in gradients.items() if value is not None}
            if not gradients:
                raise UserError(
                    f"Stage {stage.name!r} has no gradient: its loss depends on none of the "
                    "variables that it trains. Check its loss and scopes, and any stop_gradient."
                )
            report = {**means, "loss": loss}
            return {
                **{_GRADIENT + name: gradient for name, gradient in gradients.items()},
                **{
                    _UPDATE + name: tf.math.multiply_no_nan(value, share)
                    for name, value in tower.updates.items()
                    if stage.trains(name)
                },
                **{_REPORT + name: value for name, value in report.items()},
                _STOP: tf.identity(self.stop),
            }

    def _stage_losses(self) -> tuple[str, ...]:
        stage, known = self.plan.stage, self.towers[0].loss_names
        if not known or not set(names_of(stage.loss)) <= set(known):
            raise UserError(
                f"Stage {stage.name!r} trains on the loss {stage.loss!r}, but tower() returns "
                f"the losses {known}. Make the names agree."
            )
        return names_of(stage.loss) or tuple(known)

    def _shares_of_means(self, index: int) -> dict[str, tf.Tensor]:
        """For the stage's losses and the metrics: this tower's sum over the global weight."""
        tower = self.towers[index]
        unused = set(tower.loss_names) - set(self._stage_losses())
        self.pass_weights.append({})
        means = {}
        for name in (name for name in tower.sums if name not in unused):
            total = tf.constant(self.plan.stage.batch_size, tower.dtype)
            if name in tower.weighted:
                total = self._group.sum(index, tf.reduce_sum(tower.weights[name]))
                self.pass_weights[index][name] = total
            total = self.total_weights.get(name, total)
            means[name] = tf.math.divide_no_nan(tf.reduce_sum(tower.sums[name]), total)
        return means

    def _accumulate(
        self, total: dict[str, tf.Tensor], home: int
    ) -> tuple[dict[str, tf.Tensor], tf.Operation, tf.Operation]:
        """The totals of all passes, an op that adds this pass to them, and one that resets."""
        if self.plan.accumulate == 1:
            return total, tf.no_op(), tf.no_op()
        sums, adds, resets = {}, [], []
        for name, value in total.items():
            spec = VariableSpec(ACCUMULATED + name, tuple(value.shape), value.dtype)
            earlier = self.variables.get(spec, home)
            adds.append(earlier.assign_add(value, read_value=False))
            sums[name] = self.variables.value(spec.name, home) + value
            with tf.control_dependencies([sums[name]]):
                resets.append(earlier.assign(tf.zeros_like(value), read_value=False))
        return sums, tf.group(adds), tf.group(resets)


def _part(total: Mapping[str, tf.Tensor], prefix: str) -> dict[str, tf.Tensor]:
    return {name[len(prefix) :]: value for name, value in total.items() if name.startswith(prefix)}
