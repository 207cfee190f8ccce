"""How SegDecNet trains: its stages from scratch, and on frozen nets."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from towers import Source, Stage
from towers.data.source import lacking_masks

CACHED_PIXELS = 160e6  # ResNet-18's features for these take 1 to 2 GB.
_MOST_VIEWS = 16
_MANY_DEFECTS = 75
_FLIPS = ("flip", "flip_vertical")


def from_scratch() -> list[Stage]:
    common: dict[str, Any] = {
        "batch_size": 4,
        "balance": True,
        "augment": ("flip", "flip_vertical", "scale", "contrast"),
    }
    # For the stages that learn masks from scratch. `dec` has too few views to spend on it.
    turned: dict[str, Any] = common | {"augment": (*common["augment"], "rotate")}
    return [
        Stage("seg", "seg", "segment", train_steps=900, window=(256, 256), **turned),
        Stage("dec", "dec", "decision", "seg", train_steps=600, views=2, **common),
        Stage("joint", ("seg", "dec"), optional=True, train_steps=600, **common),
        Stage("mixed", ("seg", "dec"), optional=True, train_steps=600, **turned),
    ]


def shortened(stages: Sequence[Stage], source: Source) -> list[Stage]:
    """From scratch, `seg` and `dec` are sooner done with a few defects than with many."""
    if source.is_stream:  # Its labels are only those of its head.
        return list(stages)
    share = float(np.clip(np.sum(source.labels == 1) / _MANY_DEFECTS, 0.5, 1))
    return [
        each if each.optional else replace(each, train_steps=round(share * (each.train_steps or 0)))
        for each in stages
    ]


def on_frozen_nets(decision_flips: bool) -> list[Stage]:
    """No stage trains those, so their features are computed once for each view."""
    common: dict[str, Any] = {
        "batch_size": 6,
        "balance": True,
        "augment": _FLIPS,
        "views": 1,
    }
    masks: dict[str, Any] = common | {
        "train_steps": 600,
        "optimizer": "adamw",
        "learning_rate": 2e-3,
        "weight_decay": 0.05,
        "warmup": 0.1,
    }
    deciding: dict[str, Any] = common | {"augment": _FLIPS if decision_flips else ()}
    both = ("seg", "dec"), ("segment", "decision")
    return [
        Stage("seg", "seg", "segment", window=(768, 768), whole_share=0, **masks),
        Stage("dec", "dec", "decision", "seg", train_steps=40, learning_rate=3e-4, **deciding),
        Stage("joint", *both, optional=True, **masks),
        Stage("mixed", *both, optional=True, **masks),
    ]


def fitted(
    stages: Sequence[Stage], source: Source, size: tuple[int, int], budget: float = CACHED_PIXELS
) -> list[Stage]:
    """The stages, with the windows and views that suit these training images."""
    seg, *others = stages
    if lacking_masks(source).sum() == np.sum(source.labels == 1):
        seg = replace(seg, window=None)  # No mask says where a window should go.
    if seg.views:
        pixels = len(source) * math.prod(np.minimum(seg.window or size, size).tolist())
        seg = replace(seg, views=min(max(int(budget / pixels), 1), _MOST_VIEWS))
        # A zoom blurs a surface's grain, so it pays only once the four flips are used up.
        seg = replace(seg, augment=(*_FLIPS, "scale")) if seg.views > 4 else seg
    return [seg, *others]
