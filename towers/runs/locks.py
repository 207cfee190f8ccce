"""Keeps two trainers out of one folder. Each lock yields a function that raises once it is lost."""

from __future__ import annotations

import contextlib
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock

from towers.data.io import storage
from towers.errors import TrainingError, UserError
from towers.internals.console import log
from towers.runs import documents

SECONDS_PER_BEAT, BEATS_TO_WAIT = 5.0, 6
_BEAT, _UNKNOWN = ".beat", "unknown"


def locked(
    folder: str, who: str = "trainer", flag: str = "--model_dir"
) -> contextlib.AbstractContextManager[Callable[[], None]]:
    taken = UserError(f"Another {who} is running in {folder}. Stop it, or use another {flag}.")
    return (_claimed if storage.is_url(folder) else _locked_by_the_system)(folder, taken)


@contextlib.contextmanager
def _locked_by_the_system(folder: str, taken: UserError) -> Iterator[Callable[[], None]]:
    """The system drops the lock with its process, so a killed run leaves none behind."""
    lock = filelock.FileLock(os.path.join(folder, "train.lock"))
    with documents.writing(lock.lock_file):
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise taken from None
    try:
        yield lambda: None
    finally:
        lock.release()


@contextlib.contextmanager
def _claimed(folder: str, taken: UserError) -> Iterator[Callable[[], None]]:
    """A bucket has no locks. A trainer writes a claim, and goes on only if it then sees no other.

    It shows that it lives by rewriting a second file. A claim that has gone silent is removed by
    the next trainer, and its owner, if it was only held up, finds that out before it saves again.
    """
    claims = os.path.join(folder, ".claims")
    _remove_dead_claims(claims, taken)
    name = f"{_machine()}+{os.getpid()}+{uuid.uuid4().hex}"
    mine, ended = os.path.join(claims, name), threading.Event()

    def beat() -> None:
        while not ended.wait(SECONDS_PER_BEAT):
            with contextlib.suppress(UserError, OSError):
                storage.write_bytes(mine + _BEAT, str(time.time()).encode())

    def confirm() -> None:
        with documents.writing(mine):
            if not storage.exists(mine):
                raise TrainingError(
                    f"Another process has taken over {folder}, since this one was silent for too "
                    "long. This one has stopped without saving."
                )

    heart = threading.Thread(target=beat, daemon=True)
    heart.start()
    try:
        with documents.writing(mine):
            storage.make_folder(claims)
            storage.write_bytes(mine, b"A process is writing to this folder.\n")
        if _names(claims) != {name}:
            raise taken
        yield confirm
    finally:
        ended.set()
        heart.join()
        with contextlib.suppress(UserError):
            _remove(mine)


def _remove_dead_claims(claims: str, taken: UserError) -> None:
    """Goes by whether a file changes, since the machines' clocks need not agree."""
    names = _names(claims)
    if doubtful := [os.path.join(claims, name) for name in names if not _has_died_here(name)]:
        seconds = SECONDS_PER_BEAT * BEATS_TO_WAIT
        log.info(f"{claims} has another process's claim. Waiting {seconds:g} s for it to stir.")
        first = list(map(_last_beat, doubtful))
        for _ in range(BEATS_TO_WAIT):
            time.sleep(SECONDS_PER_BEAT)
            now = map(_last_beat, doubtful)
            if any(new not in (old, None) for old, new in zip(first, now, strict=True)):
                raise taken
    for name in names:
        with documents.writing(claims):
            _remove(os.path.join(claims, name))


def _names(claims: str) -> set[str]:
    return (
        {name for name in storage.children(claims) if "." not in name}
        if storage.exists(claims)
        else set()
    )


def _has_died_here(name: str) -> bool:
    machine, _, rest = name.partition("+")
    process = rest.partition("+")[0]
    return machine == _machine() != _UNKNOWN and not os.path.exists(f"/proc/{process}")


def _machine() -> str:
    """Equal where process numbers mean the same. A host name is not, between containers."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}-{os.stat('/proc/self/ns/pid').st_ino}"
    except OSError:
        return _UNKNOWN


def _last_beat(claim: str) -> bytes | None:
    with contextlib.suppress(FileNotFoundError):
        return storage.read_bytes(claim + _BEAT)
    return None


def _remove(claim: str) -> None:
    for path in (claim, claim + _BEAT):
        with contextlib.suppress(FileNotFoundError):
            storage.remove(path)
