"""One class a pixel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import tensorflow as tf

from towers.config.settings import Settings
from towers.data.geometry.resizing import Size, resize_classes
from towers.data.source import IGNORE_INDEX, Dataset
from towers.errors import UserError
from towers.tasks.base import Arrays, Metrics, Task, Tensors, named
from towers.tasks.drawing import as_rgb, class_colours, class_overlay
from towers.tasks.review import (
    Bars,
    Case,
    Chart,
    Confusion,
    Gallery,
    Headline,
    Histogram,
    Review,
    lowest,
)
from towers.tasks.scores import kappa, low_kappa

_MOST_CONFUSED_CLASSES = 32  # Each sample keeps a matrix, which grows with the square of this.


class Segmentation(Task):
    """The model predicts "logits", [samples, height, width, classes]."""

    kind = "segmentation"
    predictions = ("logits",)
    key_metric, maximize = "mean_iou", True

    def for_run(self, settings: Settings, kind_names: Sequence[str]) -> Self:
        if settings.scale:
            raise UserError("--scale does not apply to segmentation. Give an --image_size instead.")
        return super().for_run(settings, kind_names)

    def check_data(self, dataset: Dataset) -> None:
        if "mask" not in dataset.train.get(0) or len(dataset.class_names) < 2:
            raise UserError("Segmentation needs a 'mask' in each sample, and two or more classes.")

    def measure(self, batch: Arrays, predictions: Arrays) -> dict[str, np.ndarray]:
        classes = predictions["logits"].shape[-1]
        counts, matrices = [], []
        for truth, logits in zip(batch["mask"], predictions["logits"], strict=True):
            known = truth != IGNORE_INDEX
            true, found = truth[known], resize_classes(logits.argmax(-1), truth.shape)[known]
            parts = (true[true == found], true, found)
            counts.append([np.bincount(part, minlength=classes) for part in parts])
            if classes <= _MOST_CONFUSED_CLASSES:
                pairs = np.bincount(true.astype(int) * classes + found, minlength=classes**2)
                matrices.append(pairs.reshape(classes, classes))
        records = dict(
            zip(("hit", "true", "found"), np.moveaxis(np.array(counts), 1, 0), strict=True)
        )
        return records | ({"confusion": np.array(matrices, np.int32)} if matrices else {})

    def summarize(
        self, records: Arrays, calibration: Metrics, class_names: Sequence[str]
    ) -> Metrics:
        hit, true, found = (records[name].sum(axis=0) for name in ("hit", "true", "found"))
        union = true + found - hit
        # A class that is neither there nor predicted has no IoU, and stays out of the mean.
        ious = {
            name: float(hit[index] / union[index]) if union[index] else None
            for index, name in enumerate(class_names)
        }
        present = [iou for iou in ious.values() if iou is not None]
        return {
            "pixel_accuracy": float(hit.sum() / true.sum()) if true.sum() else None,
            "mean_iou": float(np.mean(present)) if present else None,
            "kappa": kappa(hit, true, found),
            "class_iou": ious,
        }

    def doubt(self, validation: Metrics) -> str | None:
        return low_kappa(validation.get("kappa"))

    def panels(self, sample: Arrays, prediction: Arrays, dataset: Dataset) -> list[np.ndarray]:
        image, masks = sample["image"], (sample["mask"], prediction["logits"].argmax(-1))
        return [as_rgb(image), *(class_overlay(image, mask, dataset.palette) for mask in masks)]

    def review(self, records: Arrays, figures: Metrics, dataset: Dataset) -> Review:
        union = records["true"] + records["found"] - records["hit"]
        labelled = union.any(axis=1)
        ious = (records["hit"] / np.maximum(union, 1)).sum(1) / np.maximum((union > 0).sum(1), 1)
        charts: list[Chart] = [
            Bars("IoU by class", "Over all pixels of the split.", shares=figures["class_iou"]),
            Histogram(
                "IoU by image",
                "The mean over the classes that an image has or is given.",
                axis="mean IoU",
                groups={"": ious[labelled]},
            ),
        ]
        if "confusion" in records:
            counts = records["confusion"].sum(axis=0, dtype=np.int64)
            names = named(dataset.class_names, len(counts))
            caption = "Pixels, and their share of each true class."
            charts.append(Confusion("Confusion matrix", caption, names=names, counts=counts))
        cases = [Case(index, f"mean IoU {ious[index]:.3f}") for index in lowest(ious, labelled)]
        colours = dict(zip(dataset.class_names, class_colours(dataset.palette), strict=False))
        return Review(
            headlines=[
                Headline("Mean IoU", figures["mean_iou"], "overlap over union, a class at a time"),
                Headline("Pixel accuracy", figures["pixel_accuracy"], "pixels of the right class"),
            ],
            charts=charts,
            galleries=[Gallery("Worst images", "Those with the lowest mean IoU.", cases, colours)],
            panel_titles=("image", "true mask", "predicted mask"),
        )

    def columns(
        self, prediction: Arrays, calibration: Metrics, class_names: Sequence[str]
    ) -> dict[str, Any]:
        logits = prediction["logits"]
        names = named(class_names, logits.shape[-1])
        counts = np.bincount(logits.argmax(-1).ravel(), minlength=len(names))
        shares = (counts / counts.sum()).astype(np.float32)
        return {f"share_{name}": share for name, share in zip(names, shares, strict=True)}

    def mask(self, prediction: Arrays, size: Size) -> np.ndarray:
        return resize_classes(prediction["logits"].argmax(-1).astype(np.uint8), size)

    def exported(
        self, predictions: Tensors, calibration: Metrics, class_names: Sequence[str]
    ) -> dict[str, tf.Tensor]:
        return {"mask": tf.argmax(predictions["logits"], axis=-1, output_type=tf.int32)}
