"""One class an image."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from towers.data.source import Dataset
from towers.errors import UserError
from towers.tasks.base import Arrays, Figures, Task, Tensors, check_labels


class Classification(Task):
    """The model predicts "logits", [samples, classes]."""

    kind = "classification"
    predictions = ("logits",)
    key_metric, maximize = "accuracy", True

    def check_data(self, dataset: Dataset) -> None:
        check_labels(dataset)

    def measure(self, batch: Arrays, predictions: Arrays) -> dict[str, np.ndarray]:
        logits, labels = predictions["logits"], batch["label"]
        if logits.ndim != 2 or logits.shape[1] <= labels.max():
            raise UserError(
                f"The logits have shape {logits.shape}; give them context.num_classes columns."
            )
        ranking = np.argsort(-logits, axis=1, kind="stable")
        odds = np.exp(logits - logits.max(axis=1, keepdims=True))
        return {
            "label": labels,
            "predicted": ranking[:, 0],
            "confidence": 1 / odds.sum(axis=1),
            "rank": (ranking == labels[:, None]).argmax(axis=1),
        }

    def summarize(
        self, records: Arrays, calibration: Figures, class_names: Sequence[str]
    ) -> Figures:
        classes = max(len(class_names), records["predicted"].max() + 1)
        confusion = np.zeros((classes, classes), int)
        np.add.at(confusion, (records["label"], records["predicted"]), 1)
        return {
            "accuracy": float(np.mean(records["rank"] == 0)),
            "top5_accuracy": float(np.mean(records["rank"] < 5)),
            "confusion_matrix": confusion.tolist(),
        }

    def exported(
        self, predictions: Tensors, calibration: Figures, class_names: Sequence[str]
    ) -> dict[str, tf.Tensor]:
        logits = predictions["logits"]
        classes = tf.argmax(logits, axis=1)
        names = [*class_names, *map(str, range(len(class_names), logits.shape[1]))]
        return {
            "classes": classes,
            "labels": tf.gather(names, classes),
            "probabilities": tf.nn.softmax(logits),
        }
