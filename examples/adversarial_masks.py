"""SegDecNet whose masks must also fool a critic that has seen true ones.

towers train --model examples/adversarial_masks.py:Adversarial
"""

from dataclasses import replace

import tensorflow as tf
import tf_slim as slim

from towers import Loss, Outputs, Turn
from towers.models.segdecnet import SegDecNet


class Adversarial(SegDecNet):
    fooling_weight: float = 0.01

    def stages(self):
        seg, dec, *_ = super().stages()
        # Each step trains the critic first, and then the masks against the critic as it now is.
        turns = (Turn("critic", "critic"), Turn(("seg", "fooling"), "segment"))
        return [replace(seg, turns=turns, rate_scales={"critic": 0.3}), dec]

    def tower(self, batch, context):
        outputs = super().tower(batch, context)
        found = outputs.predictions["mask"][..., None]
        on_found, on_true = self.critic(found), self.critic(self.mask_target(batch, found))
        critic = tf.nn.softplus(on_found) + tf.nn.softplus(-on_true)
        losses = {
            "critic": Loss(critic, batch["has_mask"]),
            "fooling": self.fooling_weight * tf.nn.softplus(-on_found),
        }
        return Outputs({**outputs.losses, **losses}, outputs.predictions)

    def critic(self, mask):
        """A logit for each patch of the mask: high where it looks like a true one."""
        with tf.compat.v1.variable_scope("critic", reuse=tf.compat.v1.AUTO_REUSE):
            net = slim.conv2d(mask, 8, 3, 2, activation_fn=tf.nn.leaky_relu, scope="conv1")
            return slim.conv2d(net, 1, 3, activation_fn=None, scope="conv2")
