import numpy as np
import pytest

from towers.tasks.classification import Classification
from towers.tasks.defect.detection import DefectDetection
from towers.tasks.defect.guard.limits import CAUSE
from towers.tasks.scores import fit_threshold
from towers.tasks.segmentation import Segmentation

LABELS = np.array([1, 0, 1, 1, 0, 0, 0])
SCORES = np.array([0.9, 0.8, 0.7, 0.4, 0.3, 0.2, 0.1])


def defect_records(labels, scores):
    """Every defect covers the top half; the predicted mask has the score in its top left cell."""
    masks, found = np.zeros((len(labels), 16, 16), np.uint8), np.zeros((len(labels), 2, 2))
    masks[labels == 1, :8], found[:, 0, 0] = 1, scores
    batch = {"label": labels, "mask": masks, "has_mask": np.ones(len(labels))}
    return DefectDetection().measure(batch, {"score": scores, "mask": found, CAUSE: labels * 0})


def test_defect_figures_against_values_worked_out_on_paper():
    figures = DefectDetection().summarize(defect_records(LABELS, SCORES), {}, ())
    assert figures["average_precision"] == pytest.approx((1 + 2 / 3 + 3 / 4) / 3)
    assert figures["auroc"] == pytest.approx(10 / 12)
    assert (figures["false_alarms"], figures["misses"]) == (1, 1)
    assert figures["false_alarms_at_zero_misses"] == 1
    assert figures["mask_iou"] == pytest.approx(2 / 7)


def test_the_mirror_image_that_pads_a_picture_counts_in_no_mask_figure():
    padding = np.uint8(np.indices((1, 16, 16))[2] >= 8)
    batch = {"label": [1], "mask": np.ones_like(padding), "has_mask": 1, "padding": padding}
    records = DefectDetection().measure(batch, {"score": [1], "mask": np.eye(2)[None], CAUSE: [0]})
    assert (records["overlap"], records["union"]) == (1, 2)


@pytest.mark.parametrize("recall, threshold", [(None, 0.35), (0.3, 0.85), (0.6, 0.55), (1, 0.35)])
def test_thresholds_lie_midway_between_scores(recall, threshold):
    assert fit_threshold(LABELS, SCORES, recall) == pytest.approx(threshold)


def test_nothing_predicted_defective_gives_defined_figures_and_advice():
    figures = DefectDetection().summarize(defect_records(LABELS, SCORES * 0), {}, ())
    assert (figures["false_alarms"], figures["misses"], figures["mask_iou"]) == (0, 3, 0)
    assert "all black" in figures["warnings"][0]


def test_without_defects_the_threshold_goes_no_higher_than_the_good_images_need():
    task, records = DefectDetection(), defect_records(LABELS * 0, SCORES)
    calibration = task.calibrate(records, None)
    assert max(SCORES) < calibration["threshold"] < max(SCORES) + 1e-3
    assert task.summarize(records, calibration, ())["average_precision"] is None


def test_a_defect_without_a_mask_is_marked_so():
    image = np.zeros((9, 9, 1), np.uint8)
    prepared = [DefectDetection().prepare({"image": image, "label": n}, (4, 4)) for n in (0, 1)]
    assert [sample["has_mask"] for sample in prepared] == [1, 0]


def test_classification_figures():
    logits = np.array([np.arange(7.0), np.arange(7.0), np.arange(7.0), -np.arange(7.0)])
    task = Classification()
    records = task.measure({"label": np.array([6, 2, 1, 0])}, {"logits": logits})
    figures = task.summarize(records, {}, "abcdefg")
    assert (figures["accuracy"], figures["top5_accuracy"]) == (0.5, 0.75)
    assert np.argwhere(figures["confusion_matrix"]).tolist() == [[0, 0], [1, 6], [2, 6], [6, 6]]


def test_segmentation_leaves_out_ignored_pixels_and_absent_classes():
    truth, found = np.array([[[0, 0, 1, 1, 255]]]), np.array([[[0, 1, 1, 1, 0]]])
    task = Segmentation()
    figures = task.summarize(task.measure({"mask": truth}, {"logits": np.eye(3)[found]}), {}, "abc")
    assert figures["pixel_accuracy"] == 0.75
    assert figures["class_iou"] == {"a": 0.5, "b": 2 / 3, "c": None}
    assert figures["mean_iou"] == pytest.approx(7 / 12)
