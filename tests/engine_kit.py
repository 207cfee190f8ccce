"""Small nets, and ways to step the engine directly."""

from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf
import tf_slim as slim

from towers import Loss, Model, Outputs, Stage, layers
from towers.engine.graph import Plan, TowerGraph
from towers.engine.placement import Placement
from towers.engine.sessions import TrainEngine
from towers.engine.variables import initial_values
from towers.internals import cpu

get_variable = tf.compat.v1.get_variable


class Everything(Model):
    """Batch norm, dropout, a regulariser, an embedding and a loss with weights."""

    norm: bool = True

    def tower(self, batch, context):
        net = slim.conv2d(
            batch["image"],
            4,
            3,
            activation_fn=tf.tanh,
            normalizer_fn=layers.batch_norm if self.norm else None,
            normalizer_params={"context": context},
            weights_regularizer=slim.l2_regularizer(0.05),
            scope="trunk",
        )
        net = layers.dropout(slim.flatten(net), context, 0.3)
        table = get_variable("embedding", [5, 3])
        words = tf.reduce_sum(tf.nn.embedding_lookup(table, batch["words"]), 1)
        logits = slim.fully_connected(tf.concat([net, words], 1), 3, None, scope="head")
        entropy = tf.nn.sparse_softmax_cross_entropy_with_logits(batch["label"], logits)
        losses = {"entropy": entropy, "size": Loss(logits**2, batch["weight"])}
        return Outputs(losses, {"logits": logits})


class Function(Model):
    """A model from a function of batch and context."""

    def __init__(self, tower):
        self.tower = tower


def everything_batch(size, seed=0):
    rng = np.random.default_rng(seed)
    return {
        "image": rng.integers(0, 256, (size, 4, 4, 2), np.uint8),
        "words": rng.integers(0, 5, (size, 3)),
        "label": rng.integers(0, 3, size),
        "weight": (rng.random(size) * (np.arange(size) % 3 != 1)).astype(np.float32),
        "key": rng.integers(0, 2**62, size),
    }


def plan_for(model, batch, stage=None, towers=1, mirrored=False, device_type="cpu", **options):
    size = len(batch["key"])
    stage = stage or Stage("train")
    hardware = {name: options.pop(name) for name in ("shards", "tf32") if name in options}
    return Plan(
        model=model,
        stage=Stage(**vars(stage) | {"batch_size": size}),
        inputs={k: tf.TensorSpec(v.shape[1:], v.dtype) for k, v in batch.items() if k != "key"},
        num_classes=3,
        placement=Placement(towers=towers, mirrored=mirrored, device_type=device_type, **hardware),
        **options,
    )


def step_with_gradients(engine, *arguments, reads=(), **options):
    names = {f"gradient/{name}": name for name in engine.graph.reached}
    result = engine.step(*arguments, reads=[*reads, *names], **options)
    return SimpleNamespace(
        **vars(result), gradients={v: result.tensors[k] for k, v in names.items()}
    )


def drawn_weights(model, batch, stage, **options):
    """For a backbone too, which the engine would not leave to chance."""
    graph = TowerGraph(plan_for(model, batch, stage, **options), training=True)
    return initial_values([graph.variables.specs[name] for name in graph.model_variables], 0)


def run_steps(model, batches, stage=None, state=None, rate=0.05, **options):
    """Returns the last step's result, with its gradients, and the state after it."""
    plan = plan_for(model, batches[0], stage, **options)
    with TrainEngine(plan, state or {}) as engine:
        for batch in batches:
            rows = plan.slicing.arrange(batch)
            result = step_with_gradients(engine, rows, rate, 0.4)
        return result, engine.state()


def assert_close(found, expected, tolerance, nonzero=True):
    """By relative L2 error, for each array."""
    assert found.keys() == expected.keys()
    for name, reference in expected.items():
        size = np.linalg.norm(reference)
        assert size > 0 or not nonzero, f"the reference {name} is zero"
        assert np.linalg.norm(found[name] - reference) <= tolerance * size, name


def ops_behind(*tensors):
    """The types of the ops that are run to compute these."""
    seen, pending = set(), {tensor.op for tensor in tensors}
    while pending:
        seen |= pending
        pending = {tensor.op for op in pending for tensor in op.inputs} - seen
    return {op.type for op in seen}


runs_bfloat16 = pytest.mark.skipif(
    "avx512f" in cpu._flags() and cpu.is_x86_without_avx512(),
    reason="TensorFlow goes by the real CPU, and hands bfloat16 to a oneDNN that may not use it",
)
