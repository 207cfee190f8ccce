"""Scalars and pictures for TensorBoard."""

from __future__ import annotations

import contextlib
import os
import time
from typing import Any

import cv2
import tensorflow as tf
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary

from towers.runs import storage
from towers.runs.storage import gfile
from towers.training.hook import Hook, Step
from towers.training.hooks.metrics_log import SECONDS_PER_FLUSH, scalars_of


class TensorBoard(Hook):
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

    def __call__(self, step: Step) -> None:
        if not step.is_logged:
            return
        values = [
            Summary.Value(tag=f"{split}/{name}", simple_value=value)
            for split, scalars in scalars_of(step).items()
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
        if time.monotonic() - self._flushed > SECONDS_PER_FLUSH:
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
