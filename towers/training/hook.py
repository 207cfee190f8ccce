"""What hooks are told after each step, and the built-in hooks: progress, log and TensorBoard."""

from __future__ import annotations

import contextlib
import json
import logging
import math
import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
import tensorflow as tf
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tqdm import tqdm

from towers.console import log
from towers.runs import storage
from towers.runs.storage import gfile

_SECONDS_PER_PLAIN_LINE = 10
_SECONDS_PER_FLUSH = 5


@dataclass(frozen=True, kw_only=True)
class Step:
    """A finished step. A hook that returns True stops the run, which is saved and can resume."""

    stage: str
    step: int  # Counted from 1.
    last_step: int
    losses: Mapping[str, float]
    learning_rate: float
    gradient_norm: float
    skipped: bool
    validation: Mapping[str, Any] | None = None  # On the steps that were evaluated.
    pictures: Sequence[np.ndarray] = ()


Hook = Callable[[Step], object]


class Progress:
    """A bar on a terminal; elsewhere a plain line now and then."""

    def __init__(self, stage: str, steps: range, batch_size: int, key_metric: str) -> None:
        self._batch_size, self._key_metric = batch_size, key_metric
        self._since, self._since_step = time.monotonic(), steps.start
        self._losses: list[float] = []
        self._bar = tqdm(
            desc=stage,
            initial=steps.start,
            total=steps.stop,
            bar_format="{l_bar}{bar}| {n}/{total}{postfix}, {remaining} left",
            disable=not (sys.stderr.isatty() and log.isEnabledFor(logging.INFO)),
        )

    def __call__(self, step: Step) -> None:
        self._losses += [] if step.skipped else [step.losses["loss"]]
        self._bar.update()
        elapsed = time.monotonic() - self._since
        due = elapsed >= (_SECONDS_PER_PLAIN_LINE if self._bar.disable else 0.5)
        if due or step.step == step.last_step:
            rate = (step.step - self._since_step) / elapsed
            loss = np.mean(self._losses or [math.nan])
            text = f"loss {loss:.4g}, {rate * self._batch_size:.1f} images/s"
            self._bar.set_postfix_str(text)
            if self._bar.disable:
                left = tqdm.format_interval((step.last_step - step.step) / rate)
                log.info(f"{step.stage} {step.step}/{step.last_step}: {text}, {left} left")
            self._since, self._since_step, self._losses = time.monotonic(), step.step, []
        if step.validation:
            shown = {k: step.validation.get(k) for k in ("loss", self._key_metric)}
            text = ", ".join(f"{k} {v:.4g}" for k, v in shown.items() if v is not None)
            log.info(f"{step.stage} {step.step}/{step.last_step}: validation {text}")

    def close(self) -> None:
        self._bar.close()


class MetricsLog:
    """metrics.jsonl. Lines past the checkpoint are dropped, since their steps are taken again."""

    def __init__(self, path: str, lines: int) -> None:
        self._path, self._flushed = path, time.monotonic()
        written = storage.read_bytes(path).split(b"\n")[:-1] if gfile.exists(path) else []
        kept = b"".join(line + b"\n" for line in written[:lines])
        storage.write_text(path, kept.decode(errors="replace"))
        self.lines = min(lines, len(written))
        self._pending: list[str] = []

    def write(self, step: Step, attempt: int) -> None:
        head = {"stage": step.stage, "attempt": attempt, "step": step.step}
        for split, scalars in _scalars(step).items():
            self._pending.append(json.dumps({**head, "split": split, **scalars}) + "\n")
            self.lines += 1
        if time.monotonic() - self._flushed > _SECONDS_PER_FLUSH:
            self.flush()

    def flush(self) -> None:
        with storage.writing(self._path), gfile.GFile(self._path, "ab") as file:
            file.write("".join(self._pending).encode())
        self._pending, self._flushed = [], time.monotonic()


class TensorBoard:
    def __init__(self, folder: str, first_step: int) -> None:
        self._path = os.path.join(folder, f"events.out.tfevents.{time.time():.6f}")
        self._flushed = time.monotonic()
        with storage.writing(self._path):
            gfile.makedirs(folder)
            # TensorBoard's own writer sums its checksums in Python, which is slow for pictures.
            self._writer = tf.io.TFRecordWriter(self._path)
        self._add(file_version="brain.Event:2")
        # Tells TensorBoard to forget what an interrupted run logged from this step on.
        self._add(step=first_step, session_log=SessionLog(status=SessionLog.START))

    def write(self, step: Step) -> None:
        values = [
            Summary.Value(tag=f"{split}/{name}", simple_value=value)
            for split, scalars in _scalars(step).items()
            for name, value in scalars.items()
            if value is not None
        ]
        for index, picture in enumerate(step.pictures):
            png = cv2.imencode(".png", picture[..., ::-1])[1].tobytes()
            height, width, _ = picture.shape
            image = Summary.Image(
                height=height, width=width, colorspace=3, encoded_image_string=png
            )
            values.append(Summary.Value(tag=f"image_truth_prediction/{index}", image=image))
        self._add(step=step.step, summary=Summary(value=values))
        if time.monotonic() - self._flushed > _SECONDS_PER_FLUSH:
            self.flush()

    def flush(self) -> None:
        with storage.writing(self._path):
            self._writer.flush()
        self._flushed = time.monotonic()

    def close(self) -> None:
        # Each checkpoint flushes, so a failure here loses only steps that are taken again.
        with contextlib.suppress(tf.errors.OpError):
            self._writer.close()

    def _add(self, **fields: Any) -> None:
        with storage.writing(self._path):
            self._writer.write(Event(wall_time=time.time(), **fields).SerializeToString())


def _scalars(step: Step) -> dict[str, dict[str, float | None]]:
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
