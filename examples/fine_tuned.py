"""SegDecNet, which goes on to fine-tune its trunk on the samples that it finds hardest.

towers train --model examples/fine_tuned.py:FineTuned --data_dir KolektorSDD.zip
"""

from dataclasses import replace

import numpy as np

from towers.models.segdecnet import SegDecNet


def hardest(source, now):
    """Good and defective samples take turns, and each is drawn by its last loss."""
    weights = np.nan_to_num(now.losses, nan=1.0) + 0.02  # One that was never seen counts as hard.
    return [weights * (source.labels == label) for label in (0, 1)]


class FineTuned(SegDecNet):
    pretrained: str = "timm/resnet18.a1_in1k"
    memory: int = 0

    def stages(self):
        seg, dec, *_ = super().stages()
        tune = replace(
            seg,
            name="tune",
            needs="seg",
            scopes=("segment", "resnet/layer2", "resnet/layer3"),
            sampler=hardest,
            losses_every=10,
            train_steps=200,
            learning_rate=5e-4,
            rate_scales={"resnet": 0.1},
            views=0,
        )
        return [replace(seg, views=4), tune, replace(dec, needs="tune")]
