"""Contrastive pretraining, then fine-tuning: towers train --model examples/contrastive.py:SimCLR"""

import numpy as np
import tensorflow as tf
import tf_slim as slim

import towers


def jitter(sample, rng):
    """Any function of a sample and a generator is a transform."""
    gains = rng.uniform(0.7, 1.3, sample["image"].shape[-1])
    return sample | {"image": (sample["image"] * gains).clip(0, 255).astype(np.uint8)}


class SimCLR(towers.Model):
    width: int = 16
    temperature: float = 0.2

    def stages(self):
        common = {"batch_size": 64, "augment": ("flip", "shift", jitter)}
        slow_body = {"rate_scales": {"body": 0.1}, "learning_rate": 1e-2}
        return [
            towers.Stage("pretrain", "contrast", ("body", "projection"), epochs=5, **common),
            towers.Stage("tune", "entropy", ("body", "head"), "pretrain", **slow_body, **common),
        ]

    def tower(self, batch, context):
        image = batch["image"]
        noisy = image[:, :, ::-1] + 0.4 * tf.cast(
            context.random_uniform(image.shape[1:]) - 0.5, image.dtype
        )
        features, others = (self.body(view) for view in (image, noisy))
        mine, theirs = (self.project(each) for each in (features, others))
        # Each sample must find its own second view among those of the whole global batch.
        likeness = tf.matmul(mine, context.all_gather(theirs), transpose_b=True) / self.temperature
        logits = slim.fully_connected(features, context.num_classes, None, scope="head")
        entropy = tf.nn.sparse_softmax_cross_entropy_with_logits
        losses = {
            "contrast": entropy(context.position, likeness),
            "entropy": entropy(batch["label"], logits),
        }
        return towers.Outputs(losses, {"logits": logits})

    def body(self, net):
        with tf.compat.v1.variable_scope("body", reuse=tf.compat.v1.AUTO_REUSE):
            for depth in range(3):
                net = slim.conv2d(net, self.width << depth, 3, 2, scope=f"conv{depth}")
        return tf.reduce_max(net, [1, 2])

    def project(self, features):
        reuse = tf.compat.v1.AUTO_REUSE
        projected = slim.fully_connected(features, 16, None, scope="projection", reuse=reuse)
        return tf.math.l2_normalize(projected, axis=1)
