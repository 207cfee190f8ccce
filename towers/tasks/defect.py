"""Surface defects: a score and a verdict an image, and a coarse mask of where."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from towers.data.feeding.resizing import Size, resize_defects, resize_image
from towers.data.source import Dataset, Sample, lacking_masks
from towers.errors import UserError
from towers.tasks.base import Arrays, Figures, Palette, Task, Tensors, check_classes, check_labels
from towers.tasks.defect_review import review_defects
from towers.tasks.drawing import as_rgb, heat_overlay
from towers.tasks.review import Review
from towers.tasks.scores import (
    VERDICTS,
    best_f1_figures,
    errors_at,
    fit_threshold,
    flagged_at,
    ranking_figures,
    rate_interval,
)

_DEFAULT: Figures = {"threshold": 0.5, "threshold_source": "default"}


class DefectDetection(Task):
    """The model predicts "score", [samples], and "mask", [samples, h, w], both from 0 to 1.

    Its batches have "mask", and "has_mask", which is 0 for a defective image that lacks one.
    With several `kinds`, they also have "kind_mask": 0 where there is no defect, else its kind.
    """

    kind = "defect"
    predictions = ("score", "mask")
    key_metric, maximize = "average_precision", True
    default_calibration = _DEFAULT
    least_to_rank = 10

    def __init__(self, kinds: int = 1) -> None:
        self._kinds = kinds

    def check_data(self, dataset: Dataset) -> None:
        check_labels(dataset)

    def check_training_split(self, dataset: Dataset) -> list[str]:
        notes = check_classes(dataset)
        if 0 < lacking_masks(dataset.train).sum() == np.sum(dataset.train.labels == 1):
            notes.append(
                "No training defect has a mask, so the model cannot learn where defects are, and "
                "its verdicts will be poor. Draw masks for at least five."
            )
        defects = map(dataset.train.get, np.flatnonzero(dataset.train.labels == 1).tolist())
        if self._kinds > 1 and not any(
            each["mask"].max() > 1 for each in defects if "mask" in each
        ):
            raise UserError(
                f"The model has {self._kinds} kinds of defect, but no mask has a value above 1. "
                "Masks from folders are read as one kind: give arrays or a Source, whose masks "
                f"hold 1 to {self._kinds}."
            )
        return notes

    def prepare(self, sample: Sample, size: Size) -> Sample:
        mask = resize_defects(sample["mask"], size) if "mask" in sample else np.zeros(size, "uint8")
        known = "mask" in sample or sample["label"] == 0
        image = resize_image(sample["image"], size)
        kinds = (
            {"kind_mask": self._kind_mask(sample.get("mask", mask), size)}
            if self._kinds > 1
            else {}
        )
        return (
            sample | {"image": image, "mask": mask, "has_mask": np.array(known, np.float32)} | kinds
        )

    def _kind_mask(self, mask: np.ndarray, size: Size) -> np.ndarray:
        """Where kinds meet in one pixel, the last wins."""
        if mask.max() > self._kinds:
            raise UserError(
                f"A mask has the value {mask.max()}, but the model has {self._kinds} kinds of "
                f"defect. Mark them with 1 to {self._kinds}."
            )
        each = [kind * resize_defects(mask == kind, size) for kind in range(1, self._kinds + 1)]
        return np.max(each, axis=0)

    def measure(self, batch: Arrays, predictions: Arrays) -> dict[str, np.ndarray]:
        # Masks are compared on the grid of the prediction, which is coarser than the image's.
        found = predictions["mask"] >= 0.5
        true = np.stack([resize_defects(mask, found.shape[1:]) for mask in batch["mask"]]) > 0
        return {
            "label": batch["label"],
            "score": predictions["score"],
            "has_mask": batch["has_mask"],
            "mask_max": predictions["mask"].max(axis=(1, 2)),
            "overlap": (found & true).sum(axis=(1, 2)) * batch["has_mask"],
            "union": (found | true).sum(axis=(1, 2)) * batch["has_mask"],
        }

    def calibrate(self, records: Arrays, target_recall: float | None) -> Figures:
        labels = records["label"]
        if labels.all() or not labels.any():
            missing = "good" if labels.all() else "defective"
            warning = (
                f"The validation data has no {missing} image, so the threshold is the default, "
                f"{_DEFAULT['threshold']}. Raise --val_fraction to fit one."
            )
            return {**_DEFAULT, "warnings": [warning]}
        aim = f"recall {target_recall}" if target_recall else "best F1"
        fitted: Figures = {
            "threshold": fit_threshold(labels, records["score"], target_recall),
            "threshold_source": f"{aim} on validation data",
        }
        if target_recall and (defects := int(labels.sum())) * (1 - target_recall) < 1:
            fitted["warnings"] = [
                f"With {defects} validation defect{'s' * (defects > 1)}, a recall of "
                f"{target_recall} only means to flag them all. It is no promise for new images."
            ]
        return fitted

    def summarize(
        self, records: Arrays, calibration: Figures, class_names: Sequence[str]
    ) -> Figures:
        labels, scores, union = records["label"], records["score"], records["union"].sum()
        calibration = _DEFAULT | calibration
        by_mask = ranking_figures(labels, records["mask_max"])["average_precision"]
        errors = errors_at(labels, flagged_at(scores, calibration["threshold"]))
        figures = {
            "defective": int(labels.sum()),
            **ranking_figures(labels, scores),
            "mask_max_average_precision": by_mask,
            **calibration,
            **errors,
            "miss_rate_interval_95": _interval(errors["misses"], labels == 1),
            "false_alarm_rate_interval_95": _interval(errors["false_alarms"], labels == 0),
            "mask_iou": float(records["overlap"].sum() / union) if union else None,
            **best_f1_figures(labels, scores),
        }
        if labels.any() and records["mask_max"].max() < 0.5:
            figures["warnings"] = [
                "Every predicted mask is all black. Unless training has only begun, check that "
                "some training defects have masks. Then try more --train_steps, a lower "
                "--learning_rate, a larger --mask_dilation or --image_size, and keep --balance on."
            ]
        return figures

    def panels(self, sample: Arrays, prediction: Arrays, dataset: Dataset) -> list[np.ndarray]:
        image, masks = sample["image"], (sample["mask"], prediction["mask"])
        return [as_rgb(image), *(heat_overlay(image, mask) for mask in masks)]

    def review(self, records: Arrays, figures: Figures, dataset: Dataset) -> Review:
        return review_defects(records, figures)

    def columns(
        self, prediction: Arrays, calibration: Figures, class_names: Sequence[str]
    ) -> dict[str, Any]:
        score, threshold = prediction["score"], calibration["threshold"]
        return {
            "score": score,
            "verdict": VERDICTS[int(flagged_at(score, threshold))],
            "threshold": threshold,
            "defect_share": np.mean(prediction["mask"] >= 0.5, dtype=np.float32),
        }

    def mask(self, prediction: Arrays, size: Size) -> np.ndarray:
        heat = resize_image(prediction["mask"].astype(np.float32), size)
        return (heat >= 0.5).astype(np.uint8) * 255

    def overlay(self, image: np.ndarray, prediction: Arrays, palette: Palette) -> np.ndarray:
        return heat_overlay(image, prediction["mask"])

    def exported(
        self, predictions: Tensors, calibration: Figures, class_names: Sequence[str]
    ) -> dict[str, tf.Tensor]:
        score, mask = predictions["score"], predictions["mask"]
        kinds = {"kind_masks": predictions["kind_masks"]} if self._kinds > 1 else {}
        return {"score": score, "verdict": score >= calibration["threshold"], "mask": mask} | kinds


def _interval(count: int, among: np.ndarray) -> tuple[float, float] | None:
    return rate_interval(count, int(among.sum())) if among.any() else None
