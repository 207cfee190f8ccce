"""Finds the user's hooks, and keeps their state with the run."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from towers.console import log
from towers.errors import UserError
from towers.plain import plain
from towers.runs.loading import find
from towers.training.hook import AnyHook, Hook

_BUILT_IN = {"mlflow": "towers.training.hooks.mlflow:MLflow"}

HooksLike = AnyHook | type[Hook] | str | Sequence[AnyHook | type[Hook] | str]


def made_hooks(given: HooksLike) -> list[AnyHook]:
    """From hooks, their classes, and references such as `file.py:name`."""
    hooks = []
    for each in given if isinstance(given, Sequence) and not isinstance(given, str) else [given]:
        hook = find(each, _BUILT_IN, "hook") if isinstance(each, str) else each
        hook = hook() if isinstance(hook, type) else hook
        if not callable(hook):
            raise UserError(f"The hook {each!r} is no function, towers.Hook or class of one.")
        hooks.append(hook)
    return hooks


def states_of(hooks: Sequence[AnyHook]) -> dict[str, Any]:
    """As they will be read back, so that a state which cannot be stored fails at once."""
    states = {name: state for name, hook in _named(hooks).items() if (state := hook.state())}
    try:
        return dict(json.loads(json.dumps(plain(states))))
    except TypeError as error:
        raise UserError(
            f"A hook's state must be numbers, text, lists and dictionaries: {error}."
        ) from None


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
