"""A plain slim classifier: towers train --model examples/slim_classifier.py:Classifier"""

import tensorflow as tf
import tf_slim as slim

import towers
from towers import layers


class Classifier(towers.Model):
    width: int = 16  # An option: --set width=32

    def tower(self, batch, context):
        net = batch["image"]
        with slim.arg_scope([layers.batch_norm], context=context):
            for filters in (self.width, 2 * self.width, 4 * self.width):
                net = slim.conv2d(net, filters, 3, stride=2, normalizer_fn=layers.batch_norm)
        net = layers.dropout(tf.reduce_mean(net, [1, 2]), context, rate=0.2)
        logits = slim.fully_connected(net, context.num_classes, activation_fn=None, scope="head")
        loss = tf.nn.sparse_softmax_cross_entropy_with_logits(batch["label"], logits)
        return towers.Outputs(losses={"cross_entropy": loss}, predictions={"logits": logits})
