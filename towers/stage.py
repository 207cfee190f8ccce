"""A stage: which loss trains which variables, and how. Imports no TensorFlow."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from towers.config.fields import check_fields
from towers.config.scopes import bare, in_scopes, names_of
from towers.data.feeding.sampling import Sampling
from towers.data.source import Source
from towers.errors import UserError
from towers.optim.update import Update, peak_rate, scheduled_rate


@dataclass(frozen=True)
class Turn:
    """One train op of a stage that has several: its losses, and the scopes that they train."""

    loss: str | tuple[str, ...] = ()
    scopes: str | tuple[str, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "loss", names_of(self.loss))
        object.__setattr__(self, "scopes", names_of(self.scopes))

    def trains(self, name: str) -> bool:
        return not self.scopes or in_scopes(name, self.scopes)


@dataclass(frozen=True)
class Collect:
    """Makes a stage one pass over the training data, without gradients.

    `sums` and `gathers` name predictions to add up, or to keep row by row. At the end,
    `fit(collected, weights)` returns new values by variable name. `over` makes the samples of the
    pass from those of training.
    """

    fit: Callable[[dict[str, Any], dict[str, Any]], Mapping[str, Any]]
    sums: str | tuple[str, ...] = ()
    gathers: str | tuple[str, ...] = ()
    over: Callable[[Source], Source] = field(default=lambda source: source)

    def __post_init__(self) -> None:
        if both := set(names_of(self.sums)) & set(names_of(self.gathers)):
            raise UserError(f"Collect can sum {both.pop()!r} or gather it, not both.")


@dataclass(frozen=True)
class Objective:
    """The part of a stage that says what is learnt, and by which variables."""

    name: str
    loss: str | tuple[str, ...] = ()
    scopes: str | tuple[str, ...] = ()
    needs: str | tuple[str, ...] = ()
    optional: bool = False
    turns: Sequence[Turn] = field(default=(), kw_only=True)  # In place of `loss` and `scopes`.
    collect: Collect | None = field(default=None, kw_only=True)
    follows: bool = field(default=False, kw_only=True)  # `--stage` runs it after what it needs.

    @property
    def each_turn(self) -> Sequence[Turn]:
        return self.turns or [Turn(self.loss, self.scopes)]

    def trains(self, name: str) -> bool:
        """Whether a variable or scope is this stage's."""
        return any(turn.trains(name) for turn in self.each_turn)

    def tunes(self, scope: str) -> bool:
        """Whether its gradients go to that scope, or to any part of it."""
        named = (bare(each) for turn in self.each_turn for each in turn.scopes)
        parts = [scope, *(each for each in named if in_scopes(each, scope))]
        return not self.collect and any(map(self.trains, parts))


@dataclass(frozen=True)
class Stage(Sampling, Update, Objective):
    """One phase of training, with its own optimiser state and step counter.

    `loss` names the tower's losses to add up; left out, it is all of them. `scopes` are the
    variable scopes to train; left out, every variable, and "!scope" excludes one.
    `needs` are the stages to train first.
    `--stage all` leaves out the `optional` stages. The fields of `Update` and `Sampling` are
    defaults, which flags and settings files override.
    """

    def __post_init__(self) -> None:
        check_fields(self)
        if not all(isinstance(turn, Turn) for turn in self.turns) or (self.turns and self.collect):
            raise UserError("A stage's turns are a list of towers.Turn, and rule out collect.")
        if self.views and self.transforms_see_time:
            raise UserError(
                f"Stage {self.name} has fixed views, but a transform that takes `now` changes with "
                "the step. Set views=0."
            )

    def rate_at(self, step: int, length: int) -> float:
        """The learning rate of `step`, counted from 0. Past `length` it stays at its last value."""
        return scheduled_rate(self, peak_rate(self, self.batch_size), step, length)
