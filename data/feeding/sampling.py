"""The part of a stage that says which samples it sees, and how. Imports no TensorFlow."""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

from towers.config.fields import setting, takes

AUGMENTATIONS = ("flip", "flip_vertical", "shift", "scale", "rotate", "crop", "contrast")


@dataclass(frozen=True)
class Sampling:
    batch_size: int = setting(
        32, "the global batch, over all towers and hosts", least=1, most=2**20
    )
    train_steps: int | None = setting(None, "train the stage until its step N", least=1)
    epochs: float = setting(
        10.0, "the stage's length, where train_steps is not given", above=0, most=10**6
    )
    balance: bool = setting(False, "draw every class equally often")
    sampler: Any | None = setting(
        None, "", choices=(), objects=(partial(takes, 2), "a function of source and now")
    )
    losses_every: int = setting(
        0, "renew the losses that a sampler of yours sees every N steps; 0 keeps none", least=0
    )
    augment: tuple[Any, ...] = setting(
        (),
        "a list, or 'none'",
        choices=AUGMENTATIONS,
        objects=(lambda f: takes(2, f) or takes(3, f), "a function of sample and rng"),
    )
    mask_dilation: int = setting(
        0, "widen training masks by N pixels of the input", least=0, most=256
    )
    window: tuple[int, int] | None = setting(
        None, "train on HxW windows, placed on the mask where there is one"
    )
    whole_share: float = setting(
        1 / 3, "with a window: the last share of the schedule sees whole images", least=0, below=1
    )
    views: int = setting(
        0, "augment each sample in N fixed ways and cache frozen features; 0 is unlimited", least=0
    )

    @property
    def own_transforms(self) -> list[Any]:
        return [each for each in self.augment if not isinstance(each, str)]

    @property
    def transforms_see_time(self) -> bool:
        return not all(takes(2, each) for each in self.own_transforms)

    def length_on(self, samples: int) -> int:
        return self.train_steps or math.ceil(self.epochs * samples / self.batch_size)

    def for_images(self, shape: tuple[int, ...] | None) -> Self:
        """This stage, less a window that would cover images of that shape."""
        covers = self.window and shape and all(map(operator.ge, self.window, shape))
        return replace(self, window=None) if covers else self

    def parts(self, length: int, steps: range) -> list[tuple[Self, range]]:
        """`steps`, cut where windows give way to whole images. Each part needs its own graph.

        Normalisers see other statistics in a window, so a net that knows only windows misjudges
        whole images.
        """
        if not (self.window and self.whole_share):
            return [(self, steps)]
        switch = round(length * (1 - self.whole_share))
        windowed = self, range(steps.start, min(switch, steps.stop))
        whole = replace(self, window=None), range(max(switch, steps.start), steps.stop)
        return [part for part in (windowed, whole) if part[1]]
