"""What to tell the user when defect data, or a run on it, promises a useless model."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from towers.data.io.problems import some
from towers.data.source import Source, lacking_masks
from towers.errors import UserError
from towers.tasks.base import Arrays, Metrics
from towers.tasks.defect.guard.limits import CAUSE, CAUSES
from towers.tasks.review import lowest
from towers.tasks.scores import flagged_in, is_usable

_FEW_DEFECTS, _FEW_MASKS = 10, 3
_WEAK_AUROC = 0.7
_PRETRAINED = "--pretrained auto"


def check_defects(train: Source) -> list[str]:
    """Refuses data without a defect. Returns notes on data with too little to learn from."""
    defects, lacking = int(np.sum(train.labels == 1)), int(lacking_masks(train).sum())
    if not defects:
        raise UserError(
            "All training samples are of class 'good', but this model learns from defects. Add "
            f"some, or learn from good parts alone: {_PRETRAINED}, without --set memory=0."
        )
    if defects < _FEW_DEFECTS and lacking and defects - lacking < _FEW_MASKS:
        return [
            f"Warning: {defects - lacking} of the {defects} training defects have a mask, which is "
            f"too little to learn from. Draw their masks, and use {_PRETRAINED}, which also flags "
            "whatever differs from the good images."
        ]
    if lacking < defects:
        return []
    return [
        "Warning: no training defect has a mask, so the model must find out where defects are. "
        f"That works best with {_PRETRAINED}, and better still with masks for five of them."
    ]


def unusable_notes(records: Arrays, names: Sequence[str]) -> list[str]:
    causes = records.get(CAUSE, np.zeros(0, int))
    return [
        f"Flagged as not usable, since {CAUSES[cause]}: "
        f"{some([names[index] for index in np.flatnonzero(causes == cause).tolist()], 5)}."
        for cause in np.unique(causes[causes > 0])
    ]


def label_notes(records: Arrays, threshold: float, names: Sequence[str]) -> list[str]:
    """Names the pictures that are labelled good but score as defects, the highest first."""
    flagged = flagged_in(records, threshold) & is_usable(records) & (records["label"] == 0)
    if not flagged.any():
        return []
    return [
        "These validation images are labelled good, but score as defects. Check their labels: "
        f"{some([names[index] for index in lowest(-records['score'], flagged, None)], 5)}."
    ]


def near_chance(auroc: float | None) -> str | None:
    if auroc is None or auroc >= _WEAK_AUROC:
        return None
    return f"its AUROC is {auroc:.2f}, where guessing gives 0.5"


def chance_warnings(figures: Metrics) -> list[str]:
    if not (doubt := near_chance(figures["auroc"])):
        return []
    return [
        f"This model is little better than chance on these images: {doubt}. Do not rely on its "
        "verdicts. Check the labels and masks with `towers data --preview`. Then try "
        f"{_PRETRAINED}, --tile if the defects are small, or more --train_steps."
    ]
