"""A stage: which loss trains which variables, and how. Imports no TensorFlow."""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass, replace

from towers.fields import check_fields, setting

AUGMENTATIONS = ("flip", "flip_vertical", "shift", "scale", "rotate", "crop", "contrast")


@dataclass(frozen=True)
class Stage:
    """One phase of training, with its own optimiser state and step counter.

    `loss` names the tower's losses to add up; left out, it is all of them. `scopes` are the
    variable scopes to train; left out, every variable. `needs` are the stages to train first.
    `--stage all` leaves out the `optional` stages. The other fields are defaults, which flags
    and settings files override.
    """

    name: str
    loss: str | tuple[str, ...] = ()
    scopes: str | tuple[str, ...] = ()
    needs: str | tuple[str, ...] = ()
    optional: bool = False

    batch_size: int = setting(32, "the global batch, over all towers and hosts", least=1)
    train_steps: int | None = setting(None, "train the stage until its step N", least=1)
    epochs: float = setting(10.0, "the stage's length, where train_steps is not given", above=0)
    optimizer: str = setting("adam", "", choices=("sgd", "momentum", "adam", "adamw"))
    learning_rate: float = setting(1e-3, "the peak rate", above=0)
    reference_batch: int = setting(
        0, "scale the rate by batch_size / N; 0 leaves it as it is", least=0
    )
    momentum: float = setting(0.9, "of the momentum optimiser", least=0, below=1)
    nesterov: bool = setting(False, "use Nesterov's momentum")
    schedule: str = setting("cosine", "", choices=("cosine", "step", "constant"))
    warmup: float = setting(0.05, "the share of the schedule spent warming up", least=0, below=1)
    weight_decay: float = setting(0.0, "on kernels, not on biases and norms", least=0)
    clip_norm: float = setting(0.0, "clip the global gradient norm; 0 is off", least=0)
    average_decay: float = setting(
        0.0, "evaluate on a moving average of the weights; 0 is off", least=0, below=1
    )
    balance: bool = setting(False, "draw every class equally often")
    augment: tuple[str, ...] = setting((), "a list, or 'none'", choices=AUGMENTATIONS)
    mask_dilation: int = setting(0, "widen training masks by N pixels of the input", least=0)
    window: tuple[int, int] | None = setting(
        None, "train on HxW windows, placed on the mask where there is one"
    )
    whole_share: float = setting(
        1 / 3, "with a window: the last share of the schedule sees whole images", least=0, below=1
    )
    views: int = setting(
        0, "augment each sample in N fixed ways and cache frozen features; 0 is unlimited", least=0
    )

    def __post_init__(self) -> None:
        check_fields(self)

    def trains(self, name: str) -> bool:
        """Whether a variable or scope is this stage's."""
        return not self.scopes or in_scopes(name, names_of(self.scopes))

    def for_images(self, shape: tuple[int, ...] | None) -> Stage:
        """This stage, less a window that would cover images of that shape."""
        covers = self.window and shape and all(map(operator.ge, self.window, shape))
        return replace(self, window=None) if covers else self

    def parts(self, length: int, steps: range) -> list[tuple[Stage, range]]:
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

    def rate_at(self, step: int, length: int) -> float:
        """The learning rate of `step`, counted from 0. Past `length` it stays at its last value."""
        peak = self.learning_rate * (self.batch_size / (self.reference_batch or self.batch_size))
        step, warmup_steps = min(step, length - 1), int(self.warmup * length)
        if step < warmup_steps:
            return peak * (step + 1) / warmup_steps
        if self.schedule == "cosine":
            # Ending at 1% of the peak, not at 0, lets a stage that is extended still learn.
            done = (step - warmup_steps) / max(length - 1 - warmup_steps, 1)
            return peak * (0.01 + 0.99 * (1 + math.cos(math.pi * done)) / 2)
        if self.schedule == "step":
            return peak * 0.1 ** ((step >= length / 2) + (step >= length * 3 / 4))
        return peak


def names_of(names: str | tuple[str, ...]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def in_scopes(name: str, scopes: tuple[str, ...]) -> bool:
    """Whole scopes match: `segment` takes `segment/conv1`, but not `segment_aux`."""
    return any(f"{name}/".startswith(f"{scope.rstrip('/')}/") for scope in scopes)
