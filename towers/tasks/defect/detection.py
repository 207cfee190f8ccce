"""Surface defects: a score and a verdict an image, and regions that say where and what."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import tensorflow as tf

from towers.config.settings import Settings
from towers.data.geometry.frames import FRAME, Frame
from towers.data.geometry.resizing import Size, resize_defects, resize_image
from towers.data.source import NO_KIND, Dataset, Sample
from towers.errors import UserError
from towers.tasks.base import (
    Arrays,
    Judged,
    Metrics,
    Palette,
    Task,
    Tensors,
    check_classes,
    check_labels,
)
from towers.tasks.defect.advice import (
    chance_warnings,
    check_defects,
    label_notes,
    near_chance,
    unusable_notes,
)
from towers.tasks.defect.guard.limits import CAUSE, CAUSES, NO_SCORE
from towers.tasks.defect.kinds import errors_by_kind, kind_figures, plain_kind
from towers.tasks.defect.pictures import (
    HEAT_MAPS,
    KIND_MAPS,
    heat_of,
    judged_kind,
    kinds_of,
    pixel_counts,
)
from towers.tasks.defect.pixel_ranking import pixel_auroc
from towers.tasks.defect.regions import CUT, FIELDS, IN_MILLIMETRES, PLACES, find_regions
from towers.tasks.defect.review import review_defects
from towers.tasks.defect.thresholds import DEFAULT, Tail, Validated, distance_between
from towers.tasks.defect.wrong_labels import doubtful_labels
from towers.tasks.drawing import as_rgb, heat_overlay, marked_overlay
from towers.tasks.review import Review
from towers.tasks.scores import (
    VERDICTS,
    best_f1_figures,
    errors_at,
    flagged_in,
    is_usable,
    lowest_flagged,
    ranking_figures,
    rate_interval,
)

if TYPE_CHECKING:
    from towers.runs.facts import DataFacts


class DefectDetection(Task):
    """The model predicts "score", [samples], and "mask", [samples, h, w], both from 0 to 1.

    It may add "outline", a sharper "mask" that regions are then taken from, and "kinds",
    [samples, h, w, kinds], the probability of each kind of defect in each cell.

    Its batches have "mask", and "has_mask", which is 0 for a defective image that lacks one
    and for an unlabelled one.
    With several `kinds`, they also have "kind_mask": 0 where there is no defect, else its kind.
    """

    kind = "defect"
    predictions = ("score", "mask")
    key_metric, maximize = "average_precision", True
    default_calibration = DEFAULT
    least_to_rank, takes_unlabelled = 10, True
    maps = (*HEAT_MAPS, *KIND_MAPS)
    summed = ("pixels",)
    defect_columns: tuple[str, ...] = FIELDS

    kind_names: Sequence[str] = ()
    min_area = 0
    false_alarm_rate: float | None = None
    pixel_size: float | None = None

    def __init__(self, kinds: int = 1) -> None:
        self._kinds = kinds

    def for_run(self, settings: Settings, kind_names: Sequence[str]) -> Self:
        task = copy.copy(self)
        task.kind_names, task.min_area = kind_names, settings.min_area or 0
        task.false_alarm_rate, task.pixel_size = settings.false_alarm_rate, settings.pixel_size
        task.defect_columns = (*FIELDS, *IN_MILLIMETRES) if task.pixel_size else FIELDS
        return task

    def region_kinds(self, kinds: np.ndarray | tf.Tensor | None = None) -> list[str]:
        """Names the kinds in a model's map of them. Those without a name get numbers."""
        if kinds is None:
            return [plain_kind(self.kind_names)]
        return [*self.kind_names, *map(str, range(len(self.kind_names) + 1, kinds.shape[-1] + 1))]

    def check_data(self, dataset: Dataset) -> None:
        check_labels(dataset)

    def check_training_split(self, dataset: Dataset) -> list[str]:
        notes = [*check_defects(dataset.train), *check_classes(dataset)]
        defects = map(dataset.train.get, np.flatnonzero(dataset.train.labels == 1).tolist())
        if self._kinds > 1 and not any(
            each["mask"].max() > 1 for each in defects if "mask" in each
        ):
            raise UserError(
                f"The model has {self._kinds} kinds of defect, but no mask has a value above 1. "
                "Leave out defect_kinds, since kinds in files are found without it, or give arrays "
                f"or a Source whose masks hold 1 to {self._kinds}."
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
        if "padding" in batch:
            inside = [resize_defects(each == 0, found.shape[1:]) > 0 for each in batch["padding"]]
            found, true = found & inside, true & inside
        return {
            "label": batch["label"],
            "score": np.nan_to_num(predictions["score"], nan=1),
            "has_mask": batch["has_mask"],
            "mask_max": np.nan_to_num(predictions["mask"].max(axis=(1, 2)), nan=1),
            "overlap": (found & true).sum(axis=(1, 2)) * batch["has_mask"],
            "union": (found | true).sum(axis=(1, 2)) * batch["has_mask"],
            CAUSE: predictions[CAUSE],
        }

    def measure_picture(
        self, sample: Arrays, prediction: Arrays, outside: np.ndarray | None
    ) -> dict[str, np.ndarray]:
        kind = NO_KIND if kinds_of(prediction) is None else prediction["region_kind"][0]
        return {
            "pixels": pixel_counts(sample, prediction, outside),
            # If it is flagged: their number, their area, and the strongest one's kind.
            "regions": np.array(
                [prediction["region_total"], prediction["region_area"].sum(), kind]
            ),
            "kinds": np.array(judged_kind(sample, prediction)),
        }

    def calibrate(self, records: Arrays, target_recall: float | None) -> Metrics:
        scores = Validated(records)
        if self.false_alarm_rate:
            return scores.for_false_alarms(self.false_alarm_rate, Tail())
        return scores.for_recall(target_recall) if target_recall else scores.for_fewest_errors()

    def warnings_on(self, records: Arrays, calibration: Metrics, names: Sequence[str]) -> list[str]:
        doubts = label_notes(records, calibration["threshold"], names) if calibration else []
        return [*unusable_notes(records, names), *doubts]

    def doubt(self, validation: Metrics) -> str | None:
        return near_chance(validation.get("auroc"))

    def summarize(
        self, records: Arrays, calibration: Metrics, class_names: Sequence[str]
    ) -> Metrics:
        labels, scores, union = records["label"], records["score"], records["union"].sum()
        calibration = {**DEFAULT, **calibration}
        by_mask = ranking_figures(labels, records["mask_max"])["average_precision"]
        flagged = flagged_in(records, calibration["threshold"])
        errors = errors_at(labels, flagged)
        figures = {
            "defective": int(labels.sum()),
            **ranking_figures(labels, scores),
            "mask_max_average_precision": by_mask,
            **calibration,
            **errors,
            "unusable": int((~is_usable(records)).sum()),
            "miss_rate_interval_95": _interval(errors["misses"], labels == 1),
            "false_alarm_rate_interval_95": _interval(errors["false_alarms"], labels == 0),
            "mask_iou": float(records["overlap"].sum() / union) if union else None,
            "pixel_auroc": pixel_auroc(records["pixels"].sum(0)) if "pixels" in records else None,
            **kind_figures(records, flagged, self.kind_names),
            **best_f1_figures(labels, scores),
        }
        if labels.any() and records["mask_max"].max() < 0.5:
            figures["warnings"] = [
                "Every predicted mask is all black. Unless training has only begun, check that "
                "some training defects have masks. Then try more --train_steps, a lower "
                "--learning_rate, a larger --mask_dilation or --scale, and keep --balance on."
            ]
        if warnings := chance_warnings(figures):
            figures["warnings"] = [*figures.get("warnings", ()), *warnings]
        return figures

    def panels(self, sample: Arrays, prediction: Arrays, dataset: Dataset) -> list[np.ndarray]:
        image, masks = sample["image"], (sample["mask"], heat_of(prediction))
        inside = sample.get("padding", np.zeros(image.shape[:2])) == 0
        height, width = inside[:, 0].sum(), inside[0].sum()
        pictures = [as_rgb(image), *(heat_overlay(image, mask) for mask in masks)]
        return [picture[:height, :width] for picture in pictures]

    def judged(
        self, records: Arrays, calibration: Metrics, class_names: Sequence[str]
    ) -> Judged | None:
        flagged = flagged_in(records, {**DEFAULT, **calibration}["threshold"])
        verdicts = np.where(is_usable(records), np.take(VERDICTS, flagged), "not usable")
        return Judged(verdicts, errors_by_kind(records, flagged, self.kind_names), records["score"])

    def doubtful_labels(
        self, records: Arrays, calibration: Metrics, groups: Sequence[str]
    ) -> list[int]:
        return doubtful_labels(records, {**DEFAULT, **calibration}["threshold"], groups)

    def certainty(self, cells: Mapping[str, Any]) -> float | None:
        return distance_between(cells["score"], cells["threshold"])

    def review(self, records: Arrays, figures: Metrics, dataset: Dataset) -> Review:
        return review_defects(records, figures)

    def decide(self, predictions: Tensors, calibration: Metrics) -> dict[str, tf.Tensor]:
        """Settles each picture's verdict and its regions together, so that they agree."""
        score, heat, cause = predictions["score"], heat_of(predictions), predictions[CAUSE]
        # No threshold would flag a NaN.
        is_unscored = tf.equal(cause, 0) & tf.math.is_nan(score + tf.reduce_sum(heat, [1, 2]))
        cause += tf.cast(is_unscored, tf.int32) * CAUSES.index(NO_SCORE)
        usable = tf.equal(cause, 0)
        cut = calibration.get("threshold", -np.inf)
        flagged = usable & (score >= (cut if tf.is_tensor(cut) else lowest_flagged(cut)))
        regions = find_regions(
            heat, predictions[FRAME], flagged, kinds_of(predictions), self.min_area, self.pixel_size
        )
        return {
            "verdict": (regions["total"] > 0) | ~usable,
            "usable": usable,
            CAUSE: cause,
            **{f"region_{name}": values for name, values in regions.items()},
        }

    def defects(self, prediction: Arrays) -> list[Sequence[Any]]:
        names, total = self.region_kinds(kinds_of(prediction)), prediction["region_total"]
        fields = (prediction[f"region_{name}"][:total] for name in self.defect_columns)
        return [(names[kind], *numbers) for kind, *numbers in zip(*fields, strict=True)]

    def columns(
        self, prediction: Arrays, calibration: Metrics, class_names: Sequence[str]
    ) -> dict[str, Any]:
        heat = heat_of(prediction)
        shown = heat[Frame.of(prediction).cells_shown(heat.shape)]
        return {
            "score": prediction["score"],
            "verdict": VERDICTS[int(prediction["verdict"])],
            "threshold": calibration["threshold"],
            "defect_share": np.mean(shown >= CUT, dtype=np.float32),
        }

    def mask(self, prediction: Arrays, size: Size) -> np.ndarray:
        heat = Frame.of(prediction).smooth(heat_of(prediction))
        return (heat >= CUT).astype(np.uint8) * 255

    def overlay(self, image: np.ndarray, prediction: Arrays, palette: Palette) -> np.ndarray:
        return marked_overlay(image, Frame.of(prediction).blocky(prediction["region_cells"]))

    def exported(
        self, predictions: Tensors, calibration: Metrics, class_names: Sequence[str]
    ) -> dict[str, tf.Tensor]:
        masks = ("mask", "kind_masks") if self._kinds > 1 else ("mask",)
        whole = ("score", "verdict", "usable", CAUSE, *masks, "region_total")
        names = [f"region_{name}" for name in self.defect_columns]
        return {
            **{name: predictions[name] for name in whole},
            **{n: tf.reshape(predictions[n][:, :PLACES], [-1, PLACES]) for n in names},
            "region_count": tf.minimum(predictions["region_total"], PLACES),
        }

    def about_outputs(self, predictions: Tensors, facts: DataFacts) -> dict[str, Any]:
        kinds = self.region_kinds(kinds_of(predictions))
        regions = {"most": PLACES, "kinds": kinds, "picture_size": list(facts.typical_size)}
        return {"regions": regions, "unusable_causes": list(CAUSES)}


def _interval(count: int, among: np.ndarray) -> tuple[float, float] | None:
    return rate_interval(count, int(among.sum())) if among.any() else None
