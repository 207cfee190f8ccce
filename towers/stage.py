"""A stage: which loss trains which variables, and how. Imports no TensorFlow."""

from __future__ import annotations

from dataclasses import dataclass

from towers.data.feeding.sampling import Sampling
from towers.fields import check_fields
from towers.optim.update import Update, peak_rate, scheduled_rate
from towers.scopes import in_scopes


@dataclass(frozen=True)
class Objective:
    name: str
    loss: str | tuple[str, ...] = ()
    scopes: str | tuple[str, ...] = ()
    needs: str | tuple[str, ...] = ()
    optional: bool = False

    def trains(self, name: str) -> bool:
        """Whether a variable or scope is this stage's."""
        return not self.scopes or in_scopes(name, self.scopes)


@dataclass(frozen=True)
class Stage(Sampling, Update, Objective):
    """One phase of training, with its own optimiser state and step counter.

    `loss` names the tower's losses to add up; left out, it is all of them. `scopes` are the
    variable scopes to train; left out, every variable. `needs` are the stages to train first.
    `--stage all` leaves out the `optional` stages. The fields of `Update` and `Sampling` are
    defaults, which flags and settings files override.
    """

    def __post_init__(self) -> None:
        check_fields(self)

    def rate_at(self, step: int, length: int) -> float:
        """The learning rate of `step`, counted from 0. Past `length` it stays at its last value."""
        return scheduled_rate(self, peak_rate(self, self.batch_size), step, length)
