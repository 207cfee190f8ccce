"""The part of a stage that says how weights change. Imports no TensorFlow until a rule is made."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from towers.fields import setting
from towers.optim import schedules


def _made(name: str, **options: Any) -> Any:
    return pkgutil.resolve_name(f"towers.optim.{name}")(**options)


_RULES: dict[str, Callable[[Update], Any]] = {
    "sgd": lambda _: _made("sgd:SGD"),
    "momentum": lambda u: _made("momentum:Momentum", momentum=u.momentum, nesterov=u.nesterov),
    "adam": lambda _: _made("adam:Adam"),
    "adamw": lambda _: _made("adam:Adam", decouples_decay=True),
}
_SCHEDULES: dict[str, Callable[[Update], schedules.Schedule]] = {
    "cosine": lambda update: schedules.cosine(update.warmup),
    "step": lambda _: schedules.tenfold_drops,
    "constant": lambda _: lambda step, length: 1.0,
}


@dataclass(frozen=True)
class Update:
    optimizer: Any = setting("adam", "", choices=tuple(_RULES))
    learning_rate: float = setting(1e-3, "the peak rate", above=0)
    reference_batch: int = setting(
        0, "scale the rate by batch_size / N; 0 leaves it as it is", least=0
    )
    momentum: float = setting(0.9, "of the momentum optimiser", least=0, below=1)
    nesterov: bool = setting(False, "use Nesterov's momentum")
    schedule: Any = setting("cosine", "", choices=tuple(_SCHEDULES))
    warmup: float = setting(0.05, "the share of the schedule spent warming up", least=0, below=1)
    weight_decay: float = setting(0.0, "on kernels, not on biases and norms", least=0)
    clip_norm: float = setting(0.0, "clip the global gradient norm; 0 is off", least=0)
    average_decay: float = setting(
        0.0, "evaluate on a moving average of the weights; 0 is off", least=0, below=1
    )


def rule_of(update: Update) -> Any:
    return _RULES[update.optimizer](update)


def transforms_of(update: Update) -> list[Any]:
    return [_made("transforms:ClipNorm", limit=update.clip_norm)] if update.clip_norm else []


def peak_rate(update: Update, batch_size: int) -> float:
    return update.learning_rate * (batch_size / (update.reference_batch or batch_size))


def scheduled_rate(update: Update, peak: float, step: int, length: int) -> float:
    step, warmup_steps = min(step, length - 1), int(update.warmup * length)
    if step < warmup_steps:
        return peak * (step + 1) / warmup_steps
    return peak * _SCHEDULES[update.schedule](update)(step, length)
