"""Finds defect masks that follow another convention than the one they would be read by."""

from __future__ import annotations

from collections.abc import Mapping

from towers.data.io.problems import some
from towers.data.scan.defect_values import Codes, DefectValues
from towers.data.source import IGNORE_INDEX
from towers.errors import UserError

_SPECK = 9  # So few pixels are more likely a tool's stray than a defect.
_NEARLY_ALL = 0.9


def doubt_masks(masks: Mapping[str, Codes], values: DefectValues, is_declared: bool) -> None:
    """Raises if they do. `is_declared` if a class list says that 255 means ignore."""
    _on_background(masks, values)
    if values.table.get(IGNORE_INDEX) == IGNORE_INDEX and not is_declared:
        _on_ignoring(masks, values)


def _marked(codes: Codes, values: DefectValues) -> int:
    if not values.table:
        return codes.marked
    areas = (codes.areas or {}).items()
    return sum(area for code, area in areas if values.table[code] not in (0, IGNORE_INDEX))


def _on_background(masks: Mapping[str, Codes], values: DefectValues) -> None:
    shares = {name: _marked(codes, values) / codes.pixels for name, codes in masks.items()}
    large = [name for name, share in shares.items() if share > 0.5]
    full = sum(share > _NEARLY_ALL for share in shares.values())
    is_usual = 2 * len(large) > len(shares) or (full and 2 * full >= len(shares))
    if is_usual and all(shares.values()):  # An empty mask shows what the background is.
        raise UserError(
            f"{len(large)} of {len(shares)} masks mark most of their image as a defect: "
            f"{some(large, 3)}. Their background seems not to be black (0). Save them with a black "
            "background, inverted if need be. If the defects are that large, give a good image "
            "an all-black mask."
        )


def _on_ignoring(masks: Mapping[str, Codes], values: DefectValues) -> None:
    white = {n: codes for n, codes in masks.items() if IGNORE_INDEX in (codes.areas or ())}
    beside = {n: area for n, codes in white.items() if (area := _marked(codes, values))}
    remedy = (
        "If 255 marks defects, save all masks with only 0 and 255. If it marks pixels to ignore, "
        "add a classes.txt with the lines `0 background`, `1 defect` and `255 ignore`."
    )
    if max(beside.values(), default=0) <= _SPECK:
        raise UserError(
            f"{some(beside, 3)}: a few pixels of a small value lie beside 255, which would make "
            f"255 mean ignore in all {len(white)} masks that hold it. {remedy}"
        )
    only = [name for name in white if name not in beside]
    if len(only) > len(beside):
        raise UserError(
            f"{len(only)} masks hold only 0 and 255, and would mark no defect ({some(only, 3)}), "
            f"since 255 lies beside small values in {some(beside, 3)}. {remedy}"
        )
