"""SegDecNet with three kinds of defect, a Dice loss and a transform of its own.

towers train --model examples/defect_kinds.py:Kinds
"""

from dataclasses import replace

import cv2
import numpy as np
import tensorflow as tf

import towers
from towers.models.segdecnet import SegDecNet


class Parts(towers.Source):
    """Drawn on the spot. A mask holds 1 for a scratch, 2 for a pit and 3 for a stain."""

    def get(self, index):
        rng, mask = np.random.default_rng(index), np.zeros((96, 96), np.uint8)
        (x, y), kind = rng.integers(20, 76, 2).tolist(), index % 3 + 1
        if self.labels[index]:
            cv2.ellipse(mask, (x, y), [(18, 1), (4, 4), (12, 9)][kind - 1], x * y, 0, 360, kind, -1)
        image = rng.normal(120, 8, mask.shape) + np.array([0, 90, -90, -40])[mask]
        return {"image": image.astype(np.uint8)[..., None], "mask": mask}


def grain(sample, rng):
    noisy = sample["image"] + rng.normal(0, rng.uniform(0, 6), sample["image"].shape)
    return sample | {"image": noisy.clip(0, 255).astype(np.uint8)}


class Kinds(SegDecNet):
    defect_kinds: int = 3
    width: int = 8
    features: int = 32

    def read_data(self, data_dir):
        parts = Parts(labels=np.arange(240) % 2)
        return towers.Dataset(train=parts, class_names=("good", "defect"), name="drawn")

    def stages(self):
        seg, dec, *_ = super().stages()
        seg = replace(seg, augment=("flip", "rotate", grain), train_steps=400, learning_rate=3e-3)
        return [seg, replace(dec, train_steps=100)]

    def mask_loss(self, logits, target, context):
        found = tf.sigmoid(logits)
        overlap, total = (tf.reduce_sum(x, [1, 2]) for x in (found * target, found + target))
        dice = tf.reduce_mean(1 - (2 * overlap + 1) / (total + 1), axis=1)
        return dice + tf.reduce_mean(super().mask_loss(logits, target, context), [1, 2, 3])
