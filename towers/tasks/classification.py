"""One class an image."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from towers.data.source import Dataset
from towers.errors import UserError
from towers.tasks.base import (
    Arrays,
    Judged,
    Metrics,
    Task,
    Tensors,
    check_classes,
    check_labels,
    named,
)
from towers.tasks.review import (
    ERRORS_PICTURED,
    Case,
    Chart,
    Confusion,
    Curves,
    Gallery,
    Headline,
    Histogram,
    Review,
    lowest,
)
from towers.tasks.scores import kappa, low_kappa, precision_recall

_MOST_CLASS_COLUMNS = 100


class Classification(Task):
    """The model predicts "logits", [samples, classes]."""

    kind = "classification"
    predictions = ("logits",)
    key_metric, maximize = "accuracy", True

    def check_data(self, dataset: Dataset) -> None:
        check_labels(dataset)

    def check_training_split(self, dataset: Dataset) -> list[str]:
        return check_classes(dataset)

    def measure(self, batch: Arrays, predictions: Arrays) -> dict[str, np.ndarray]:
        logits, labels = predictions["logits"], batch["label"]
        if logits.ndim != 2 or logits.shape[1] <= labels.max():
            raise UserError(
                f"The logits have shape {logits.shape}; give them context.num_classes columns."
            )
        ranking = np.argsort(-logits, axis=1, kind="stable")
        return {
            "label": labels,
            "predicted": ranking[:, 0],
            "confidence": _softmax(logits).max(axis=1),
            "rank": (ranking == labels[:, None]).argmax(axis=1),
        }

    def summarize(
        self, records: Arrays, calibration: Metrics, class_names: Sequence[str]
    ) -> Metrics:
        classes = max(len(class_names), records["predicted"].max() + 1)
        confusion = np.zeros((classes, classes), int)
        np.add.at(confusion, (records["label"], records["predicted"]), 1)
        return {
            "accuracy": float(np.mean(records["rank"] == 0)),
            "top5_accuracy": float(np.mean(records["rank"] < 5)),
            "kappa": kappa(np.diag(confusion), confusion.sum(1), confusion.sum(0)),
            "confusion_matrix": confusion.tolist(),
        }

    def doubt(self, validation: Metrics) -> str | None:
        return low_kappa(validation.get("kappa"))

    def review(self, records: Arrays, figures: Metrics, dataset: Dataset) -> Review:
        counts, confidence = np.array(figures["confusion_matrix"]), records["confidence"]
        names, right = named(dataset.class_names, len(counts)), records["rank"] == 0
        headlines = [
            Headline("Accuracy", figures["accuracy"], "the share of right answers"),
            Headline("Mistakes", f"{(~right).sum()} of {len(right)}"),
        ]
        if len(names) > 5:
            headlines.append(Headline("Top-5 accuracy", figures["top5_accuracy"]))
        charts: list[Chart] = [
            Histogram(
                "Confidence",
                "The probability that the model gave its answer.",
                axis="confidence",
                groups={"right": confidence[right], "wrong": confidence[~right]},
            ),
            Confusion(
                "Confusion matrix",
                "Images, and their share of each true class.",
                names=names,
                counts=counts,
            ),
        ]
        if right.any():
            recalls, precisions = precision_recall(right, confidence)
            curve = Curves(
                "Precision and recall",
                "If only answers above some confidence are accepted.",
                axes=("recall: images answered rightly", "precision: answers that are right"),
                lines={"": (recalls * right.mean(), precisions)},
                shares=True,
            )
            charts.insert(0, curve)
        cases = [
            Case(
                index,
                f"{names[records['label'][index]]}, taken for "
                f"{names[records['predicted'][index]]} with confidence {confidence[index]:.3f}",
                "wrong",
            )
            for index in lowest(-confidence, ~right, count=None)
        ]
        worst = Gallery(
            "Worst mistakes",
            "Every wrong answer, the most confident first.",
            cases,
            pictured=ERRORS_PICTURED,
        )
        return Review(headlines=headlines, charts=charts, galleries=[worst])

    def columns(
        self, prediction: Arrays, calibration: Metrics, class_names: Sequence[str]
    ) -> dict[str, Any]:
        logits = prediction["logits"]
        names, best, odds = named(class_names, len(logits)), int(logits.argmax()), _softmax(logits)
        cells = {"score": odds[best], "verdict": names[best], "class_index": best}
        if len(odds) <= _MOST_CLASS_COLUMNS:
            cells |= {f"probability_{name}": p for name, p in zip(names, odds, strict=False)}
        return cells

    def judged(
        self, records: Arrays, calibration: Metrics, class_names: Sequence[str]
    ) -> Judged | None:
        names = np.array(named(class_names, records["predicted"].max() + 1))
        true, found = names[records["label"]], names[records["predicted"]]
        errors = np.where(true == found, "", np.char.add("mistakes: ", true))
        return Judged(found, errors, records["confidence"])

    def certainty(self, cells: Mapping[str, Any]) -> float | None:
        return cells.get("score")

    def exported(
        self, predictions: Tensors, calibration: Metrics, class_names: Sequence[str]
    ) -> dict[str, tf.Tensor]:
        logits = predictions["logits"]
        classes = tf.argmax(logits, axis=1)
        return {
            "classes": classes,
            "labels": tf.gather(named(class_names, logits.shape[1]), classes),
            "probabilities": tf.nn.softmax(logits),
        }


def _softmax(logits: np.ndarray) -> np.ndarray:
    odds = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return np.asarray(odds / odds.sum(axis=-1, keepdims=True))
