"""What a sampler or a transform knows of the step that it works for."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from towers.errors import UserError


@dataclass(frozen=True, kw_only=True, eq=False)
class Moment:
    """They get it as `now`. Nothing in it depends on how far ahead a batch is loaded."""

    step: int = 1  # Counted from 1, as a hook does.
    length: int = 1  # Of the stage's schedule.
    controls: Mapping[str, Any] = field(default_factory=dict)  # What hooks gave `step.steer`.
    known_losses: np.ndarray | None = field(default=None, repr=False)

    @property
    def progress(self) -> float:
        """As the tower's `context.progress`."""
        return min((self.step - 1) / self.length, 1.0)

    @property
    def losses(self) -> np.ndarray:
        """Each sample's last loss, or NaN if it has had none."""
        if self.known_losses is None:
            raise UserError("now.losses needs the stage's losses_every, such as losses_every=10.")
        return self.known_losses
