"""The contract of a hook: what is called after each step, and what it is told."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass(frozen=True, kw_only=True)
class Step:
    """A finished step."""

    stage: str
    step: int  # Counted from 1.
    last_step: int
    losses: Mapping[str, float]
    learning_rate: float
    gradient_norm: float
    skipped: bool
    validation: Mapping[str, Any] | None = None  # On the steps that were evaluated.
    pictures: Sequence[np.ndarray] = ()
    attempt: int = 1  # Goes up when a stale stage starts again.
    is_logged: bool = True  # Whether metrics.jsonl gets this step.
    tensors: Mapping[str, Any] = field(default_factory=dict)  # What `Hook.reads` asked for.
    # Multiplies the stage's learning rate, from the next step on.
    scale_rate: Callable[[float], None] = field(
        default=lambda factor: None, repr=False, compare=False
    )
    # Gives keywords to the sampler and transforms, as `now.controls`, from the next step on.
    steer: Callable[..., None] = field(default=lambda **controls: None, repr=False, compare=False)


@dataclass(frozen=True, kw_only=True)
class Start:
    """What a hook is told before its first step on a graph."""

    model_dir: str
    stage: str
    settings: Mapping[str, Any]  # Under names such as `seed`, `set.width` and `seg.learning_rate`.
    is_chief: bool  # Hooks run on every host, but only the chief should write.


class Hook:
    """Any function of a Step is a hook. A subclass of this one can do more."""

    def state(self) -> dict[str, Any]:
        """What each checkpoint keeps of the hook: numbers, text, lists and dictionaries."""
        return {}

    def restore(self, state: dict[str, Any]) -> None:
        """Gets that back when the run resumes. By default, its entries become attributes."""
        vars(self).update(state)

    def begin(self, start: Start) -> None:
        """Before the first step on one graph: once a stage, and twice if it has windows."""

    def reads(self, step: int) -> Collection[str]:
        """The names of what to fetch during that step, for `Step.tensors`."""
        return ()

    def __call__(self, step: Step) -> object:
        """True stops the run, which is saved and can resume. A Step goes on to the later hooks."""
        return None

    def end(self) -> None:
        """After the last step on one graph, unless an error ended the run."""


AnyHook = Callable[[Step], object]
