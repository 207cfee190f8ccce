"""The part of a stage that says how weights change. Imports no TensorFlow until a rule is made."""

from __future__ import annotations

import math
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from towers.config.fields import setting, takes
from towers.config.scopes import EXCLUDE, in_scopes
from towers.errors import UserError
from towers.optim import schedules


def _made(name: str, **options: Any) -> Any:
    return pkgutil.resolve_name(f"towers.optim.{name}")(**options)


def _is_rule(value: Any) -> bool:
    return not isinstance(value, type) and any(hasattr(value, n) for n in ("update_step", "slots"))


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
    optimizer: Any = setting(
        "adam", "", choices=tuple(_RULES), objects=(_is_rule, "a Keras optimiser or a towers.Rule")
    )
    learning_rate: float = setting(1e-3, "the peak rate", above=0)
    rate_scales: Mapping[str, float] | None = setting(
        None, "SCOPE=X,...: these scopes learn at X times the rate", least=0
    )
    reference_batch: int = setting(
        0, "scale the rate by batch_size / N; 0 leaves it as it is", least=0
    )
    momentum: float = setting(0.9, "of the momentum optimiser", least=0, below=1)
    nesterov: bool = setting(False, "use Nesterov's momentum")
    schedule: Any = setting(
        "cosine",
        "",
        choices=tuple(_SCHEDULES),
        objects=(partial(takes, 2), "a function of step and length"),
    )
    warmup: float = setting(0.05, "the share of the schedule spent warming up", least=0, below=1)
    weight_decay: float = setting(0.0, "on kernels, not on biases and norms", least=0)
    clip_norm: float = setting(0.0, "clip the global gradient norm; 0 is off", least=0)
    gradient_transforms: tuple[Any, ...] = setting(
        (), "", choices=(), objects=(partial(takes, 2), "a function of gradients and memory")
    )
    average_decay: float = setting(
        0.0, "evaluate on a moving average of the weights; 0 is off", least=0, below=1
    )


def rule_of(update: Update) -> Any:
    rule = (
        _RULES[update.optimizer](update) if isinstance(update.optimizer, str) else update.optimizer
    )
    return _made("keras_rule:KerasRule", optimizer=rule) if hasattr(rule, "update_step") else rule


def rate_scale(update: Update, name: str) -> float:
    """Of the narrowest scope that holds this variable."""
    scales = update.rate_scales or {}
    scopes = [scope for scope in scales if in_scopes(name, scope)]
    return (
        scales[max(scopes, key=lambda scope: (not scope.startswith(EXCLUDE), len(scope)))]
        if scopes
        else 1.0
    )


def transforms_of(update: Update) -> list[Any]:
    clipping = [_made("transforms:ClipNorm", limit=update.clip_norm)] if update.clip_norm else []
    return [*update.gradient_transforms, *clipping]


def peak_rate(update: Update, batch_size: int) -> float:
    return update.learning_rate * (batch_size / (update.reference_batch or batch_size))


def scheduled_rate(update: Update, peak: float, step: int, length: int) -> float:
    step, warmup_steps = min(step, length - 1), int(update.warmup * length)
    if step < warmup_steps:
        return peak * (step + 1) / warmup_steps
    given = update.schedule
    share = float((_SCHEDULES[given](update) if isinstance(given, str) else given)(step, length))
    if not 0 <= share < math.inf:
        raise UserError(f"The schedule gave {share} for step {step}. Give a share of at least 0.")
    return peak * share
