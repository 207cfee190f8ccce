"""SegDecNet, then both halves tuned gently: towers train --model examples/three_stages.py:Tuned"""

from dataclasses import replace

from towers.models.segdecnet import SegDecNet


class Tuned(SegDecNet):
    def stages(self):
        seg, dec, joint, _ = super().stages()
        tune = replace(joint, name="tune", needs="dec", optional=False)
        return [seg, dec, replace(tune, learning_rate=1e-4, train_steps=100)]
