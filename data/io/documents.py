"""Parses JSON, YAML and XML as plain data, within limits of size and depth."""

from __future__ import annotations

import io
import json
import re
from typing import Any
from xml.etree.ElementTree import Element, ParseError

import numpy as np
import yaml
from defusedxml import DefusedXmlException, ElementTree

from towers.errors import UserError

MAX_DEPTH = 64
MAX_YAML, MAX_XML = 2**18, 2**28  # Characters.

_ALL_BUT_BRACKETS = re.compile(r'(?:"(?:[^"\\]++|\\.)*+"?|[^\[\]{}"]++)++', re.DOTALL)
_TOO_DEEP = f"it is nested past the limit of {MAX_DEPTH} levels. Export it again."


def parse_json(text: str) -> Any:
    brackets = np.frombuffer(_ALL_BUT_BRACKETS.sub("", text).encode(), np.uint8)
    if np.cumsum(np.where(np.isin(brackets, tuple(b"[{")), 1, -1)).max(initial=0) > MAX_DEPTH:
        raise UserError(_TOO_DEEP)
    try:
        return json.loads(text, strict=False)
    except ValueError as error:
        raise UserError(f"it is not whole JSON ({error}). Export it again.") from None


def parse_yaml(text: str) -> Any:
    """Only text, lists and tables: no tag builds an object, and a class called `no` stays one."""
    if len(text) > MAX_YAML:
        raise UserError(f"it is past the limit of {MAX_YAML >> 10} KiB for YAML. Shorten it.")
    text = re.sub(r"(?m)^[ \t]+|(?<=:)\t+|\t+$", lambda gap: gap[0].expandtabs(4), text)
    try:
        depth = 0
        for event in yaml.parse(text, yaml.BaseLoader):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH:
                raise UserError(_TOO_DEEP)
        return yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f" at line {mark.line + 1}" if mark else ""
        cause = getattr(error, "problem", None) or error
        raise UserError(f"it is not YAML{place} ({cause}). Correct it.") from None


def parse_xml(text: str) -> Element:
    if len(text) > MAX_XML:
        raise UserError(f"it is past the limit of {MAX_XML >> 20} MiB for XML. Export it again.")
    try:
        depth = 0
        for event, element in ElementTree.iterparse(io.StringIO(text.lstrip()), ("start", "end")):
            depth += 1 if event == "start" else -1
            if depth > MAX_DEPTH:
                raise UserError(_TOO_DEEP)
            root: Element = element
        return root
    except DefusedXmlException:
        raise UserError(
            "it declares XML entities, which are never expanded. Remove them."
        ) from None
    except ParseError as error:
        raise UserError(f"it is not whole XML ({error}). Export it again.") from None


def field(table: Any, key: str, kind: Any, default: Any = ...) -> Any:
    """A table's value, of that type. With a default, it may be left out or null."""
    value = table.get(key) if isinstance(table, dict) else None
    if value is None and default is not ... and isinstance(table, dict):
        return default
    if not isinstance(value, kind):
        raise UserError(f"its {key!r} is missing, or of the wrong type. Export it again.")
    return value
