"""A TensorFlow 1 tower script that takes only two functions from towergrad.

python examples/classic_towers.py
"""

import numpy as np
import tensorflow as tf
import tf_slim as slim

from towers import assign_to_device, average_gradients

v1 = tf.compat.v1


def loss_of(points, labels):
    with v1.variable_scope("net", reuse=v1.AUTO_REUSE):
        hidden = slim.fully_connected(points, 16, scope="hidden")
        logits = slim.fully_connected(hidden, 2, activation_fn=None, scope="logits")
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))


def train(sizes=(22, 21, 21), steps=200):
    """One tower for each of `sizes`, its share of the batch. Returns the last loss."""
    has_gpus = len(tf.config.list_physical_devices("GPU")) >= len(sizes)
    devices = [f"/gpu:{i}" if has_gpus else f"/cpu:{i + 1}" for i in range(len(sizes))]
    with tf.Graph().as_default():
        v1.set_random_seed(0)
        points, labels = v1.placeholder(tf.float32, [None, 2]), v1.placeholder(tf.int64, [None])
        parts = zip(devices, tf.split(points, sizes), tf.split(labels, sizes), strict=True)
        optimizer, tower_grads, losses = v1.train.AdamOptimizer(0.02), [], []
        for device, *part in parts:
            with v1.device(assign_to_device(device, ps_device="/cpu:0")):
                losses.append(loss_of(*part))
                tower_grads.append(optimizer.compute_gradients(losses[-1]))
        with tf.device("/cpu:0"):
            train_op = optimizer.apply_gradients(average_gradients(tower_grads, weights=sizes))

        rng = np.random.default_rng(0)
        with v1.Session(config=v1.ConfigProto(device_count={"CPU": len(sizes) + 1})) as session:
            session.run(v1.global_variables_initializer())
            for _ in range(steps):
                batch = rng.normal(size=(sum(sizes), 2))
                feed = {points: batch, labels: batch.prod(axis=1) > 0}
                _, found = session.run([train_op, losses], feed)
    return float(np.average(found, weights=sizes))


if __name__ == "__main__":
    print(f"loss {train():.3f}")
