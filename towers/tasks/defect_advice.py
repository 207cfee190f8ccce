"""What to tell the user when defect data, or a run on it, promises a useless model."""

from __future__ import annotations

import numpy as np

from towers.data.source import Source, lacking_masks
from towers.errors import UserError
from towers.tasks.base import Figures

_FEW_DEFECTS, _FEW_MASKS = 10, 3
_WEAK_AUROC = 0.7
_PRETRAINED = "--pretrained timm/resnet18.a1_in1k"


def check_defects(train: Source) -> list[str]:
    """Refuses data without a defect. Returns notes on data with too little to learn from."""
    defects, lacking = int(np.sum(train.labels == 1)), int(lacking_masks(train).sum())
    if not defects:
        raise UserError(
            "All training samples are of class 'good', but this model learns from defects. Add "
            "some, or learn from good parts alone: towers train --model patchcore"
        )
    if defects < _FEW_DEFECTS and lacking and defects - lacking < _FEW_MASKS:
        return [
            f"Warning: {defects - lacking} of the {defects} training defects have a mask, which is "
            "too little to learn from. Use --model patchcore, which needs only the good images, or "
            f"draw their masks and use {_PRETRAINED}."
        ]
    if lacking < defects:
        return []
    return [
        "Warning: no training defect has a mask, so the model must find out where defects are. "
        f"That works best with {_PRETRAINED}, and better still with masks for five of them."
    ]


def chance_warnings(figures: Figures) -> list[str]:
    if figures["auroc"] is None or figures["auroc"] >= _WEAK_AUROC:
        return []
    return [
        f"This model is little better than chance on these images: its AUROC is "
        f"{figures['auroc']:.2f}, where guessing gives 0.5. Do not rely on its verdicts. Check the "
        f"labels and masks with `towers data --preview`. Then try SegDecNet with {_PRETRAINED}, "
        "--tile if the defects are small, more --train_steps, or --model patchcore if they are few."
    ]
