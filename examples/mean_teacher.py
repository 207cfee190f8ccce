"""A mean teacher (Tarvainen and Valpola, 2017), which also learns from pictures without a label.

towers train --model examples/mean_teacher.py:MeanTeacher --data_dir parts --unlabelled_dir line
"""

from dataclasses import replace

import numpy as np
import tensorflow as tf

from towers import Outputs, layers
from towers.models.segdecnet import SegDecNet


def in_turns(source, now):
    """Each batch of six has two good, two defective and two unlabelled samples."""
    pools = [source.labels == label for label in (0, 1, -1)]
    return [pool for pool in pools if pool.any()]


def second_view(sample, rng, now):
    """The student's picture gets noisier as the stage goes on. The teacher's stays clean."""
    noisy = sample["image"] + rng.normal(0, 6 * now.progress * rng.random(), sample["image"].shape)
    return sample | {"clean": sample["image"], "image": noisy.clip(0, 255).astype(np.uint8)}


class MeanTeacher(SegDecNet):
    pretrained: str = "timm/resnet18.a1_in1k"
    agreement_weight: float = 0.3

    def stages(self):
        seg, *others = super().stages()
        seen = {"sampler": in_turns, "augment": ("flip", "flip_vertical", second_view), "views": 0}
        seg = replace(seg, loss=("seg", "agreement"), window=(256, 256), **seen)
        return [seg, *(stage for stage in others if not stage.optional)]

    def tower(self, batch, context):
        student = super().tower(batch, context)
        if "clean" not in batch:  # In evaluation, and in the later stages.
            return student
        clean = {**batch, "image": tf.cast(batch["clean"], context.dtype) / 255}
        with layers.teacher(context, decay=0.99):
            teacher = super().tower(clean, replace(context, training=False))
        gaps = tf.square(student.predictions["mask"] - teacher.predictions["mask"])
        weight = self.agreement_weight * tf.cast(context.progress, gaps.dtype)
        losses = {**student.losses, "agreement": weight * tf.reduce_sum(gaps, [1, 2])}
        return Outputs(losses, student.predictions)
