"""Typed, documented dataclass fields: one declaration serves Python, flags and settings files."""

from __future__ import annotations

import dataclasses
import difflib
import inspect
import math
import numbers
import operator
import os
import re
import reprlib
import types
import typing
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from towers.errors import UserError

MOST = 10**9  # Of every count and amount that names no upper limit of its own.
MOST_PIXELS = 2**26
_BOUNDS = {
    "least": (operator.ge, "at least"),
    "above": (operator.gt, "above"),
    "below": (operator.lt, "below"),
    "most": (operator.le, "at most"),
}
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


def setting(default: Any, help: str, **limits: Any) -> Any:
    """A field that users may set. Limits: `choices`, `least`, `most`, `above` and `below`.

    With `is_range`, it is a pair LO:HI.
    With `objects`, a test and the words for what passes it, Python may give those for a choice.
    """
    metadata = {"help": help, **limits}
    return dataclasses.field(default=default, kw_only=True, hash=False, metadata=metadata)


def settings_of(cls: type) -> dict[str, dataclasses.Field[Any]]:
    return {field.name: field for field in dataclasses.fields(cls) if "help" in field.metadata}


def types_of(cls: type) -> dict[str, Any]:
    return typing.get_type_hints(cls)


def check_fields(record: Any) -> None:
    """Convert each setting of a frozen dataclass to its declared type, and check its limits."""
    for name, value in checked(type(record), vars(record)).items():
        object.__setattr__(record, name, value)


def checked(cls: type, values: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `values` that are settings of `cls`, converted and within their limits."""
    result, kinds = {}, types_of(cls)
    for name, field in settings_of(cls).items():
        if name in values:
            is_range = field.metadata.get("is_range")
            value = _as_range(name, values[name]) if is_range else values[name]
            result[name] = convert(name, value, kinds[name])
            if result[name] is not None:
                check_limits(name, result[name], field.metadata)
    return result


def convert(name: str, value: Any, kind: Any) -> Any:
    """`value` as `kind`. Text is parsed, so that `640x256` and `flip,crop` become tuples."""
    if isinstance(kind, types.UnionType) or typing.get_origin(kind) is typing.Union:
        if value is None or (kind != str | None and value == "none"):
            return None
        kind = typing.get_args(kind)[0]
    if typing.get_origin(kind) is tuple:
        return _convert_tuple(name, value, typing.get_args(kind))
    if typing.get_origin(kind) in (list, Sequence):
        return list(_convert_tuple(name, value, typing.get_args(kind)))
    if typing.get_origin(kind) is Mapping:
        return _convert_table(name, value, typing.get_args(kind)[1])
    if kind not in _KINDS:
        return value
    try:
        return _convert_scalar(value, kind)
    except (KeyError, ValueError, OverflowError):
        raise UserError(f"{name} must be {_KINDS[kind]}, not {reprlib.repr(value)}.") from None


def refuse_unknown(given: Iterable[str], known: Iterable[str], what: str) -> None:
    known = list(known)
    for name in given:
        if name not in known:
            raise UserError(f"{unknown(name, known, what)} Known: {', '.join(known) or 'none'}.")


def takes(count: int, function: Any) -> bool:
    """Whether it can be called with that many arguments."""
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    except ValueError:  # Some built-in functions do not say.
        pass
    return True


def unknown(name: str, known: Iterable[str], what: str) -> str:
    close = _meant(str(name), list(known))
    return f"Unknown {what} {name!r}." + (f" Did you mean {close[0]!r}?" if close else "")


def _meant(name: str, known: list[str]) -> list[str]:
    """Those with these initials, as in `lr`; else one that is spelt alike; else with this word."""
    bare = name.lstrip("-").lower()
    words = {each: each.lstrip("-").lower().split("_") for each in known}
    spelt = {"_".join(parts): each for each, parts in words.items()}
    return [
        *(e for e, parts in words.items() if parts[1:] and bare == "".join(p[:1] for p in parts)),
        *(spelt[close] for close in difflib.get_close_matches(bare, spelt, 1, 0.75)),
        *(each for each, parts in words.items() if bare in parts),
        *(spelt[close] for close in difflib.get_close_matches(bare, spelt, 1)),
    ]


def _convert_scalar(value: Any, kind: type) -> Any:
    if kind is bool:
        return _BOOLEANS[str(value).lower()]
    if kind is str and isinstance(value, str | os.PathLike) and "\0" not in os.fspath(value):
        return os.fspath(value)
    wanted = numbers.Integral if kind is int else numbers.Real
    if kind is str or isinstance(value, bool) or not isinstance(value, str | wanted):
        raise ValueError
    if not math.isfinite(kind(value)):
        raise ValueError
    return kind(value)


def _convert_tuple(name: str, value: Any, kinds: tuple[Any, ...]) -> tuple[Any, ...]:
    is_size = kinds == (int, int)
    items = value
    if isinstance(value, str):
        items = [] if value in ("", "none") else re.split("[xX,]" if is_size else ",", value)
        items = [item.strip() for item in items]
    elif not isinstance(value, list | tuple):
        items = [value]
    if is_size and len(items) == 1:
        items = [*items, *items]
    if is_size and not (
        len(items) == 2 and all(re.fullmatch(r"0*[1-9]\d{0,8}", str(n)) for n in items)
    ):
        raise UserError(f"{name} must be HEIGHTxWIDTH, such as 640x256, not {value!r}.")
    if is_size and math.prod(map(int, items)) > MOST_PIXELS:
        raise UserError(f"{name} may have at most {MOST_PIXELS:,} pixels, not {value!r}.")
    return tuple(convert(name, item, kinds[0]) for item in items)


def _as_range(name: str, value: Any) -> Any:
    if value is None or (isinstance(value, str) and value == "none"):
        return None
    try:
        low, high = map(float, value.split(":") if isinstance(value, str) else value)
    except (TypeError, ValueError, OverflowError):
        low = high = math.nan
    if not low < high:
        raise UserError(f"{name} must be LO:HI, with LO below HI, such as 0:4095, not {value!r}.")
    return low, high


def _convert_table(name: str, value: Any, kind: Any) -> dict[str, Any]:
    if isinstance(value, str):
        value = {k.strip(): v for k, _, v in (item.partition("=") for item in value.split(","))}
    if not isinstance(value, Mapping):
        raise UserError(f"{name} must be a table, such as body=0.1,head=2, not {value!r}.")
    return {key: convert(f"{name} of {key}", each, kind) for key, each in value.items()}


def check_limits(name: str, value: Any, limits: Mapping[str, Any]) -> None:
    if {"least", "above"} & set(limits) and "below" not in limits:
        limits = {"most": MOST, **limits}
    items = value.values() if isinstance(value, dict) else value
    accepts, objects = limits.get("objects", (None, ""))
    for item in items if isinstance(value, dict | tuple) else [value]:
        if accepts and not (isinstance(item, str) and limits["choices"]):
            if not accepts(item):
                names = "a name or " if limits["choices"] else ""
                raise UserError(f"{name} takes {names}{objects}, not {item!r}.")
        elif "choices" in limits:
            refuse_unknown([item], limits["choices"], name)
        for key, (holds, words) in _BOUNDS.items():
            if key in limits and not holds(item, limits[key]):
                raise UserError(f"{name} must be {words} {limits[key]:,}, not {item!r}.")
