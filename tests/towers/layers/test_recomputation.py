from dataclasses import replace

import numpy as np
import pytest
import tensorflow as tf
import tf_slim as slim

import towers
from tests.engine_kit import Function, assert_close, everything_batch, run_steps
from towers import Outputs, UserError, layers


def net(wrap):
    """Unnamed layers, an arg_scope, dropout, batch norm, two results and a tensor from outside."""

    def tower(batch, context):
        def block(net, factor):
            net = layers.dropout(slim.conv2d(net, 3, 3), context, 0.4)
            return {"a": slim.conv2d(net, 3, 3) * outer * factor, "b": net, "same": outer}

        norm = {"normalizer_fn": layers.batch_norm, "normalizer_params": {"context": context}}
        with slim.arg_scope([slim.conv2d], activation_fn=tf.tanh, **norm):
            net = outer = slim.conv2d(batch["image"], 3, 3)
            for factor in (1, 2):
                net = tf.add_n(list(wrap(block, context)(net, factor).values()))
            net = layers.dropout(slim.conv2d(net, 3, 3), context, 0.2)
        return Outputs({"loss": tf.reduce_sum(tf.sin(net), [1, 2, 3])})

    return Function(tower)


@pytest.mark.parametrize("hardware", [{}, {"towers": 3}, {"towers": 2, "shards": 3}])
def test_it_gives_the_plain_gradients_and_statistics(hardware):
    batches = [everything_batch(7)]
    plain, plain_state = run_steps(net(lambda f, _: f), batches)
    found, state = run_steps(net(layers.recompute), batches, **hardware)
    assert_close(found.gradients, plain.gradients, 1e-4)
    moving = [name for name in plain_state if "moving" in name]
    assert_close({n: state[n] for n in moving}, {n: plain_state[n] for n in moving}, 1e-4)


def grown(wrap):
    def tower(batch, context):
        def block(earlier):
            return layers.dropout(slim.conv2d(tf.concat(earlier, -1), 2, 1), replace(context), 0.3)

        maps = [batch["image"]]
        for _ in range(3):
            maps.append(wrap(block, context)(maps))
        return Outputs({"loss": tf.reduce_sum(tf.sin(maps[-1]), [1, 2, 3])})

    return run_steps(Function(tower), [everything_batch(3)])[0].gradients


def test_a_list_that_grows_and_a_copy_of_the_context_change_nothing():
    assert_close(grown(layers.recompute), grown(lambda f, _: f), 1e-5)


def stale_number(x, context):
    factor = 2
    x = layers.recompute(lambda x: x * factor, context)(x)
    factor = 3
    return x


def stale_tensor(x, context):
    x = layers.recompute(lambda: tf.sin(x), context)()
    return x


def test_unet_gives_the_plain_gradients():
    options = {"widths": (4, 4, 8, 8)}
    plain, found = (
        towers.gradients("unet", set=options | {"recompute": x}, batch_size=3, num_gpus=1 + x)
        for x in (False, True)
    )
    assert_close(found, plain, 2e-3)


@pytest.mark.parametrize(
    "block",
    [
        lambda x, context: tf.recompute_grad(lambda x: slim.conv2d(x, 3, 3))(x),
        lambda x, context: tf.recompute_grad(lambda x: layers.dropout(x, context))(x),
        lambda x, context: layers.recompute(slim.dropout, context)(x),
        stale_number,
        stale_tensor,
    ],
)
def test_what_would_be_wrong_names_the_way(block):
    def tower(batch, context):
        net = block(slim.conv2d(batch["image"], 3, 3), context)
        return Outputs({"loss": tf.reduce_sum(net, [1, 2, 3])})

    with pytest.raises(UserError, match=r"layers\.recompute"):
        run_steps(Function(tower), [everything_batch(2)])


def test_a_gradient_penalty_passes_through_instance_norm_of_many_samples():
    def tower(batch, context):
        net = slim.conv2d(
            batch["image"], 3, 3, activation_fn=tf.sin, normalizer_fn=layers.instance_norm
        )
        [slope] = tf.gradients(net, batch["image"])
        return Outputs({"penalty": tf.reduce_sum(slope**2, [1, 2, 3])})

    one, three = (run_steps(Function(tower), [everything_batch(18)], towers=n)[0] for n in (1, 3))
    assert_close(three.gradients, one.gradients, 1e-3)
    assert np.isfinite(one.losses["loss"])
