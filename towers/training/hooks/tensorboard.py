"""Scalars and pictures for TensorBoard."""

from __future__ import annotations

import os
import time
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

import cv2
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary

from towers.data.io import storage
from towers.data.io.tfrecord import framed
from towers.engine.readings import NORMS, SUMMARIES
from towers.runs import documents
from towers.training.hook import Hook, Step
from towers.training.hooks.metrics_log import is_flush_due, scalars_of


class TensorBoard(Hook):
    def __init__(self, folder: str, first_step: int, every: int = 1) -> None:
        self._folder, self._every, self._flushed = folder, every, time.monotonic()
        self._path, self._pending = "", list[bytes]()
        # Tells TensorBoard to forget what an interrupted run logged from this step on.
        self._add(step=first_step, session_log=SessionLog(status=SessionLog.START))

    def reads(self, step: int) -> Collection[str]:
        return () if step % self._every else (NORMS, SUMMARIES)

    def __call__(self, step: Step) -> None:
        if not step.is_logged:
            return
        values = [
            Summary.Value(tag=f"{split}/{name}", simple_value=value)
            for split, scalars in scalars_of(step).items()
            for name, value in scalars.items()
            if value is not None
        ]
        values += _norms_by_scope(step.tensors.get(NORMS, {}))
        for summary in step.tensors.get(SUMMARIES, ()):
            for value in Summary.FromString(summary).value:
                value.tag = value.tag.removeprefix("tower_0/")
                values.append(value)
        for index, picture in enumerate(step.pictures):
            png = cv2.imencode(".png", picture[..., ::-1])[1].tobytes()
            height, width, _ = picture.shape
            image = Summary.Image(
                height=height, width=width, colorspace=3, encoded_image_string=png
            )
            values.append(Summary.Value(tag=f"image_truth_prediction/{index}", image=image))
        self._add(step=step.step, summary=Summary(value=values))
        if is_flush_due(self._folder, self._flushed):
            self.flush()

    def flush(self) -> None:
        if not self._pending:
            return
        with documents.writing(self._folder):
            # A bucket cannot append, but TensorBoard reads a folder's files one after another.
            if not self._path or storage.is_url(self._folder):
                storage.make_folder(self._folder)
                self._path = os.path.join(self._folder, f"events.out.tfevents.{time.time():.6f}")
                self._pending.insert(0, _event(file_version="brain.Event:2"))
            storage.append(self._path, b"".join(self._pending))
        self._pending, self._flushed = [], time.monotonic()

    def _add(self, **fields: Any) -> None:
        self._pending.append(_event(**fields))


def _event(**fields: Any) -> bytes:
    # TensorBoard's own writer sums its checksums in Python, which is slow for pictures.
    return framed(Event(wall_time=time.time(), **fields).SerializeToString())


def _norms_by_scope(norms: Mapping[str, tuple[float, float]]) -> list[Summary.Value]:
    """For the scopes of the first two levels."""
    squares: dict[str, float] = defaultdict(float)
    for name, pair in norms.items():
        scopes = name.split("/")[:-1] or [name]
        for scope in {"/".join(scopes[:depth]) for depth in (1, 2)}:
            for kind, norm in zip(("gradient_norm", "update_norm"), pair, strict=True):
                squares[f"{kind}/{scope}"] += norm**2
    return [Summary.Value(tag=tag, simple_value=total**0.5) for tag, total in squares.items()]
