"""metrics.jsonl. Lines past the checkpoint are dropped, since their steps are taken again."""

from __future__ import annotations

import json
import math
import time

from towers.data.io import storage
from towers.runs import documents
from towers.training.hook import Hook, Step

_SECONDS_PER_FLUSH = 5


def is_flush_due(path: str, flushed_at: float) -> bool:
    """A bucket cannot append, so its logs wait for the next checkpoint."""
    return not storage.is_url(path) and time.monotonic() - flushed_at > _SECONDS_PER_FLUSH


class MetricsLog(Hook):
    def __init__(self, path: str, lines: int) -> None:
        self._path, self._flushed = path, time.monotonic()
        written = documents.read_bytes(path).split(b"\n")[:-1] if storage.exists(path) else []
        kept = b"".join(line + b"\n" for line in written[:lines])
        documents.write_text(path, kept.decode(errors="replace"))
        self.lines = min(lines, len(written))
        self._pending: list[str] = []

    def __call__(self, step: Step) -> None:
        if not step.is_logged:
            return
        head = {"stage": step.stage, "attempt": step.attempt, "step": step.step}
        for split, scalars in scalars_of(step).items():
            self._pending.append(json.dumps({**head, "split": split, **scalars}) + "\n")
            self.lines += 1
        if is_flush_due(self._path, self._flushed):
            self.flush()

    def flush(self) -> None:
        with documents.writing(self._path):
            storage.append(self._path, "".join(self._pending).encode())
        self._pending, self._flushed = [], time.monotonic()


def scalars_of(step: Step) -> dict[str, dict[str, float | None]]:
    """By split. A value that is not finite becomes None, since JSON has no NaN."""
    train = {
        **step.losses,
        "learning_rate": step.learning_rate,
        "gradient_norm": step.gradient_norm,
    }
    splits = {"train": train} | ({"val": dict(step.validation)} if step.validation else {})
    return {
        split: {
            name: value if math.isfinite(value) else None
            for name, value in values.items()
            if isinstance(value, int | float)
        }
        for split, values in splits.items()
    }
