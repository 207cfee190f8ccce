"""How a settings file notes a value that only Python can give, such as a function.

It holds a description in angle brackets, by which a resumed run notices a change.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

_NOT_IN_EFFECT = ("name", "learning_rate")  # Of a Keras optimiser.


def described(value: Any) -> Any:
    """`value` with each object in it replaced by its description."""
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, tuple | list):
        return tuple(map(described, value))
    if isinstance(value, Mapping):
        return {name: described(each) for name, each in value.items()}
    options: Mapping[str, Any] = {}
    if isinstance(value, functools.partial):
        value, options = value.func, value.keywords
    elif dataclasses.is_dataclass(value):
        options = {
            field.name: getattr(value, field.name)
            for field in dataclasses.fields(value)
            if field.init
        }
    elif hasattr(value, "get_config"):
        options = {k: v for k, v in value.get_config().items() if k not in _NOT_IN_EFFECT}
    words = (f" {name}={described(each)}" for name, each in options.items() if each is not None)
    return f"<{name_of(value)}{''.join(words)}>"


def name_of(value: Any) -> str:
    return value if isinstance(value, str) else getattr(value, "__name__", type(value).__name__)


def is_description(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return any(map(is_description, value))
    return isinstance(value, str) and value.startswith("<")
