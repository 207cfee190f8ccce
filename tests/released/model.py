"""The model of the version 1 fixtures, written against the first release. Do not change it."""

from dataclasses import replace

import tensorflow as tf
import tf_slim as slim

from towers.models.segdecnet import SegDecNet


class Released(SegDecNet):
    width: int = 2
    features: int = 2

    def stages(self):
        seg, dec, *_ = super().stages()
        common = {"train_steps": 6, "learning_rate": 0.01, "average_decay": 0.5}
        return [replace(seg, window=(72, 16), **common), replace(dec, **common)]

    def decision_head(self, pooled, mask, context):
        summary = tf.concat([tf.reduce_mean(pooled, [1, 2]), tf.reduce_max(mask, [1, 2])], -1)
        return slim.fully_connected(summary, 2, activation_fn=None, scope="logits")
