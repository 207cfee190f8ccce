"""SuperSimpleNet (Rolih, Fučka and Skočaj, 2024), which learns from real and made-up defects.

towers train --model examples/super_simple_net.py:SuperSimpleNet --data_dir KolektorSDD.zip
"""

import tensorflow as tf
import tf_slim as slim

import towers
from towers.models.backbones import Backbone


class SuperSimpleNet(towers.Model):
    task = "defect"
    pretrained: str = "timm/resnet18.a1_in1k"
    width: int = 128
    noise: float = 0.5  # Of a made-up defect, beside features of about 1.

    def initial_weights(self):
        return Backbone(self.pretrained).weights()

    def image_size(self, typical):
        scale = min(1, 400 / (typical[0] * typical[1]) ** 0.5)
        return tuple(max(round(side * scale / 16), 1) * 16 for side in typical)

    def stages(self):
        # The backbone is frozen, since the scopes exclude it.
        common = {"batch_size": 6, "train_steps": 600, "balance": True}
        return [towers.Stage("train", scopes="!resnet", augment="flip", views=2, **common)]

    def tower(self, batch, context):
        maps = Backbone(self.pretrained).features(batch, context)
        fine, coarse = maps["resnet/layer2"].values, maps["resnet/layer3"].values
        coarse = tf.nn.depth_to_space(tf.tile(coarse, [1, 1, 1, 4]), 2)
        net = slim.avg_pool2d(tf.concat([fine, coarse], -1), 3, 1, "SAME")
        net = towers.layers.layer_norm(slim.conv2d(net, self.width, 1, activation_fn=None))

        def cells(values):
            return tf.cast(values, net.dtype)

        target = cells(slim.max_pool2d(tf.cast(batch["mask"][..., None], tf.float32), 8, 8))
        if context.training:  # About half of the samples get a patch of noise.
            lots = context.random_uniform([*coarse.shape[1:3], 1])[:, ::2, ::2]
            lots = tf.image.resize(lots, net.shape[1:3], "nearest")
            made_up = cells(lots < 2.8 / (net.shape[1] * net.shape[2]))
            noise = cells(context.random_uniform(net.shape[1:]) - 0.5) * 12**0.5
            net, target = net + made_up * self.noise * noise, tf.maximum(target, made_up)
        label = tf.maximum(cells(batch["label"]), tf.reduce_max(target, [1, 2, 3]))

        hidden = slim.conv2d(net, self.width, 1, activation_fn=tf.nn.leaky_relu, scope="hidden")
        rare = tf.compat.v1.constant_initializer(-4)
        logits = slim.conv2d(
            hidden, 1, 1, activation_fn=None, biases_initializer=rare, scope="mask"
        )
        seen = tf.concat([slim.conv2d(tf.stop_gradient(net), 8, 5, scope="image"), logits], -1)
        pooled = tf.concat([tf.reduce_max(seen, [1, 2]), tf.reduce_mean(seen, [1, 2])], -1)
        score = slim.fully_connected(pooled, 1, None, scope="score")[:, 0] + pooled[:, 8]

        entropy = tf.nn.sigmoid_cross_entropy_with_logits
        by_cell = entropy(target, logits) * (1 + 20 * target)
        losses = {
            "mask": towers.Loss(10 * by_cell, batch["has_mask"]),
            "image": entropy(label, score),
        }
        return towers.Outputs(
            losses, {"score": tf.sigmoid(score), "mask": tf.sigmoid(logits[..., 0])}
        )
