"""One class a pixel."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from towers.data.resizing import resize_classes
from towers.data.source import IGNORE_INDEX, Dataset
from towers.errors import UserError
from towers.tasks.base import Arrays, Figures, Task, Tensors
from towers.tasks.drawing import as_rgb, class_overlay


class Segmentation(Task):
    """The model predicts "logits", [samples, height, width, classes]."""

    kind = "segmentation"
    predictions = ("logits",)
    key_metric, maximize = "mean_iou", True

    def check_data(self, dataset: Dataset) -> None:
        if "mask" not in dataset.train.get(0) or len(dataset.class_names) < 2:
            raise UserError("Segmentation needs a 'mask' in each sample, and two or more classes.")

    def measure(self, batch: Arrays, predictions: Arrays) -> dict[str, np.ndarray]:
        classes = predictions["logits"].shape[-1]
        counts = []
        for truth, logits in zip(batch["mask"], predictions["logits"], strict=True):
            known = truth != IGNORE_INDEX
            true, found = truth[known], resize_classes(logits.argmax(-1), truth.shape)[known]
            parts = (true[true == found], true, found)
            counts.append([np.bincount(part, minlength=classes) for part in parts])
        return dict(zip(("hit", "true", "found"), np.moveaxis(np.array(counts), 1, 0), strict=True))

    def summarize(
        self, records: Arrays, calibration: Figures, class_names: Sequence[str]
    ) -> Figures:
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
            "class_iou": ious,
        }

    def panels(self, sample: Arrays, prediction: Arrays, dataset: Dataset) -> list[np.ndarray]:
        image, masks = sample["image"], (sample["mask"], prediction["logits"].argmax(-1))
        return [as_rgb(image), *(class_overlay(image, mask, dataset.palette) for mask in masks)]

    def exported(
        self, predictions: Tensors, calibration: Figures, class_names: Sequence[str]
    ) -> dict[str, tf.Tensor]:
        return {"mask": tf.argmax(predictions["logits"], axis=-1, output_type=tf.int32)}
