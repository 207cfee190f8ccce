"""The contract of a task."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from towers.data.resizing import Size, resize_classes, resize_image
from towers.data.source import Dataset, Sample
from towers.errors import UserError

Arrays = Mapping[str, np.ndarray]
Tensors = Mapping[str, tf.Tensor]
Figures = dict[str, Any]


class Task:
    """On its own it reports just the model's losses and metrics, which suits any problem.

    A *calibration* is what is fitted on validation data and stored with the checkpoint, such as
    a threshold. In figures, "warnings" is a list of sentences for the user.
    """

    kind = ""  # Which built-in readers and synthetic data suit it.
    predictions: tuple[str, ...] = ()  # What the model must predict.
    key_metric = "loss"  # Picks the best checkpoint.
    maximize = False
    default_calibration: Mapping[str, Any] = {}  # Holds where none was fitted.

    def check_data(self, dataset: Dataset) -> None:
        """Raise UserError if training on this data cannot work."""

    def prepare(self, sample: Sample, size: Size) -> Sample:
        """Bring a sample that has an image to the model's input size."""
        resized = {"image": resize_image(sample["image"], size)}
        if "mask" in sample:
            resized["mask"] = resize_classes(sample["mask"], size)
        return sample | resized

    def measure(self, batch: Arrays, predictions: Arrays) -> dict[str, np.ndarray]:
        """Small per-sample records. Those of all batches are joined for the two methods below."""
        return {}

    def calibrate(self, records: Arrays, target_recall: float | None) -> Figures:
        return {}

    def summarize(
        self, records: Arrays, calibration: Figures, class_names: Sequence[str]
    ) -> Figures:
        return {}

    def panels(self, sample: Arrays, prediction: Arrays, dataset: Dataset) -> list[np.ndarray]:
        """RGB pictures of one sample, of one height, to show side by side."""
        return []

    def exported(
        self, predictions: Tensors, calibration: Figures, class_names: Sequence[str]
    ) -> dict[str, tf.Tensor]:
        """What an exported model returns, with one row a sample."""
        return dict(predictions)


def check_labels(dataset: Dataset) -> None:
    for split, source in dataset.splits.items():
        wrong = np.flatnonzero((source.labels < 0) | (source.labels >= len(dataset.class_names)))
        if len(wrong):
            raise UserError(
                f"Sample {source.names[wrong[0]]} in {split} has the label "
                f"{source.labels[wrong[0]]}. Labels must be class indices, from 0 to "
                f"{len(dataset.class_names) - 1}."
            )
