"""What an export of a run returns, made from its model's predictions."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import tensorflow as tf

from towers.data.geometry.frame_ops import spanning
from towers.data.geometry.frames import FRAME
from towers.runs.job import Job
from towers.tasks.base import Arrays, Metrics, Tensors

_TILED_CELL = 8  # Pixels of a typical picture to one cell of its exported mask.


def output_tensors(
    job: Job, calibration: Metrics, predictions: Tensors, with_predictions: bool = False
) -> dict[str, tf.Tensor]:
    """Each map among them covers just its picture, and has one size whatever the picture's is."""
    outputs = job.task.exported(predictions, calibration, job.facts.class_names)
    if with_predictions:
        outputs = {name: rows for name, rows in predictions.items() if name != FRAME} | outputs
    for name in [n for n in job.task.maps if n in outputs and outputs[n].shape.rank > 2]:
        if job.settings.tile:
            grid = [-(-side // _TILED_CELL) for side in job.picture_size]
            outputs[name] = spanning(outputs[name], predictions[FRAME], grid)
        elif job.settings.scale:
            outputs[name] = spanning(outputs[name], predictions[FRAME], outputs[name].shape[1:3])
    return outputs


def output_arrays(
    job: Job, calibration: Metrics, parts: Iterable[Arrays], with_predictions: bool = False
) -> dict[str, np.ndarray]:
    """The same for batches of predictions, joined."""
    finished = []
    with tf.device("CPU"):
        for part in parts:
            tensors = {name: tf.constant(rows) for name, rows in part.items()}
            finished.append(output_tensors(job, calibration, tensors, with_predictions))
    return {name: np.concatenate([each[name].numpy() for each in finished]) for name in finished[0]}
