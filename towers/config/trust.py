"""Which code a run's settings may start: only what this user has named, now or earlier.

A run folder can come from anyone, and importing the file that it names would execute that file.
"""

from __future__ import annotations

import contextlib
import hashlib
import importlib.machinery
import os
import sys
from pathlib import Path

from towers.errors import UserError

CODE_SETTINGS = ("model", "layout")
_named: set[str] = set()  # By this process, which may be unable to write to its home.


def trust(reference: str | None) -> None:
    """For code that the user has named."""
    if (place := _place_of(reference)) and place not in _named:
        _named.add(place)
        with contextlib.suppress(OSError, RuntimeError):
            _record_of(place).parent.mkdir(0o700, parents=True, exist_ok=True)
            _record_of(place).write_bytes(os.fsencode(place))


def refuse_untrusted(reference: str | None, setting: str, run: str) -> None:
    """For code that the settings of `run` name."""
    if not (place := _place_of(reference)) or place in _named or _has_run(reference or "", place):
        return
    with contextlib.suppress(OSError, RuntimeError):
        if _record_of(place).exists():
            return
    raise UserError(
        f"The {setting} of {run} is the code in {place}, which you have not trained with or "
        f"named before. Opening the run would execute it. Read it, and if you trust it, pass "
        f"--{setting} {reference} once."
    )


def _has_run(reference: str, place: str) -> bool:
    """As has the user's own script, or a module that it imports."""
    files = (getattr(module, "__dict__", {}).get("__file__") for module in [*sys.modules.values()])
    name = os.path.basename(place)
    same = (file for file in files if isinstance(file, str) and os.path.basename(file) == name)
    return reference.rpartition(":")[0] in sys.modules or place in map(os.path.realpath, same)


def _place_of(reference: str | None) -> str | None:
    """The file that would run, found without running any. None for a built-in or a missing one."""
    where = (reference or "").rpartition(":")[0]
    if not where:
        return None
    if where.endswith(".py"):
        path = os.path.realpath(os.path.expanduser(where))
        return path if os.path.exists(path) else None
    # A module's name says nothing by itself, since the working directory may hold one of any name.
    top = where.partition(".")[0]
    loaded = getattr(sys.modules.get(top), "__spec__", None)
    spec = loaded or importlib.machinery.PathFinder.find_spec(top, [*sys.path, os.getcwd()])
    places = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
    first = next(filter(None, places), None)
    return f"the module {where}" + (f" of {os.path.realpath(first)}" if first else "")


def _record_of(place: str) -> Path:
    state = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state"
    return Path(state, "towergrad/trusted", hashlib.sha256(os.fsencode(place)).hexdigest())
