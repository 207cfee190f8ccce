"""Tells the user's code from ours and the libraries', so that an error shows theirs first."""

from __future__ import annotations

import functools
import os
import sys
import sysconfig
import traceback
import types
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

_P = ParamSpec("_P")
_R = TypeVar("_R")
_WHOLE = "TOWERGRAD_TRACEBACK"
_NOTE = f"Set {_WHOLE}=1 to see the frames of towergrad and TensorFlow too."


def is_users(filename: str) -> bool:
    is_generated = (
        filename.startswith(("<frozen", "<string>")) or "__autograph_generated" in filename
    )
    return not (is_generated or os.path.abspath(filename).startswith(_others()))


def where(frames: Iterable[Any]) -> str:
    """The user's lines among them, as Python prints them. Outer ones end at our innermost call."""
    own: list[Any] = []
    for frame in reversed(list(frames)):
        if is_users(frame.filename):
            own.insert(0, (frame.filename, frame.lineno, frame.name, None))
        elif frame.filename.endswith(os.path.join("engine", "tower.py")):
            return "".join(traceback.format_list(own)).rstrip()
    return ""


def users_frames_first(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """An error that arose in the user's code keeps only its frames."""

    @functools.wraps(function)
    def shortened(*arguments: _P.args, **keywords: _P.kwargs) -> _R:
        __tracebackhide__ = True
        try:
            return function(*arguments, **keywords)
        except Exception as error:
            _shorten(error)
            raise

    return shortened


def report_on(error: Exception) -> str:
    """For a command to print. It is empty if the user's code had no part in the error."""
    _shorten(error)
    is_theirs = _NOTE in getattr(error, "__notes__", ())
    lines = [*users_lines(error), *traceback.format_exception_only(error)]
    return "".join(["Traceback (your code alone):\n", *lines]).rstrip() if is_theirs else ""


def users_lines(error: BaseException) -> list[str]:
    return traceback.format_tb(_users_part(error.__traceback__))


def _shorten(error: Any) -> None:
    if os.environ.get(_WHOLE) or _NOTE in getattr(error, "__notes__", ()):
        return
    if kept := _users_part(error.__traceback__):
        error.__traceback__ = kept
    elif not (getattr(error, "op", None) and _point_at_op(error)):
        return
    error.add_note(_NOTE)


def _point_at_op(error: Any) -> bool:
    """For an error that a session has raised, long after the op was made."""
    from towers.internals.tensorflow_names import forward_op, reword

    if not (lines := where(forward_op(error.op).traceback)):
        return False
    reason = error.message.rpartition("most recent call last):")[2].partition("[[{{")[0]
    reword(error, f"An op failed. It comes from\n{lines}\n{_last_line(reason)}")
    error.__traceback__, error.__suppress_context__ = None, True
    return True


def _last_line(text: str) -> str:
    return (text.strip().splitlines() or [""])[-1].strip()


def _users_part(entry: types.TracebackType | None) -> types.TracebackType | None:
    entries = []
    while entry:
        entries.append(entry)
        entry = entry.tb_next
    kept = None
    for each in reversed(entries):
        if is_users(each.tb_frame.f_code.co_filename):
            kept = types.TracebackType(kept, each.tb_frame, each.tb_lasti, each.tb_lineno)
    return kept


@functools.cache
def _others() -> tuple[str, ...]:
    package = Path(__file__).parent.parent
    ours = (package, package.parent / "models", package.parent / "data")
    installed = (path for path in sys.path if path.endswith(("site-packages", "dist-packages")))
    folders = (*ours[: 1 if (package / "data").is_dir() else 3], *installed)
    return tuple(os.path.join(str(each), "") for each in (*folders, sysconfig.get_path("stdlib")))
