"""Finds the hooks that the user has chosen, and keeps their state with the run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from towers.config.fields import takes
from towers.config.references import find
from towers.errors import UserError
from towers.internals.console import log
from towers.runs.documents import as_stored
from towers.training.hook import AnyHook, Hook

_BUILT_IN = {"mlflow": "towers.training.hooks.mlflow:MLflow"}

HooksLike = AnyHook | type[Hook] | str | Sequence[AnyHook | type[Hook] | str]


def made_hooks(given: HooksLike) -> list[AnyHook]:
    """From hooks, their classes, and references such as `file.py:name`."""
    hooks = []
    for each in given if isinstance(given, Sequence) and not isinstance(given, str) else [given]:
        hook = find(each, _BUILT_IN, "hook") if isinstance(each, str) else each
        hook = hook() if isinstance(hook, type) and takes(0, hook) else hook
        if isinstance(hook, type) or not takes(1, hook):
            raise UserError(
                f"The hook {each!r} is no function of a step, towers.Hook, or class of one that "
                "needs no arguments."
            )
        hooks.append(hook)
    return hooks


def states_of(hooks: Sequence[AnyHook]) -> dict[str, Any]:
    """As they will be read back, so that a state which cannot be stored fails at once."""
    states = {name: state for name, hook in _named(hooks).items() if (state := hook.state())}
    return as_stored(states, "A hook's state")


def restore_hooks(hooks: Sequence[AnyHook], states: Mapping[str, Any]) -> None:
    named = _named(hooks)
    for name, state in states.items():
        if name in named:
            named[name].restore(state)
        else:
            log.warning(f"This run had the hook {name}, and now goes on without it.")
    states_of(hooks)


def _named(hooks: Sequence[AnyHook]) -> dict[str, Hook]:
    named, seen = {}, Counter[str]()
    for hook in hooks:
        if isinstance(hook, Hook):
            seen[kind := type(hook).__name__] += 1
            named[kind if seen[kind] == 1 else f"{kind} {seen[kind]}"] = hook
    return named
