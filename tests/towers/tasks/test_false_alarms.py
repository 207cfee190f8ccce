import numpy as np
import pytest

from towers import UserError
from towers.data.arrays import ArraySource
from towers.data.few_masks import with_few_masks
from towers.data.source import Dataset
from towers.tasks.anomaly import AnomalyDetection
from towers.tasks.defect import DefectDetection
from towers.tasks.defect_advice import chance_warnings
from towers.tasks.false_alarms import calibration_for


@pytest.mark.parametrize("count, rate", [(199, 0.02), (49, 0.1), (20, 0.02), (8, 0.02)])
def test_new_good_images_are_flagged_at_about_the_wanted_rate(count, rate):
    odds = np.random.default_rng(0).exponential(0.3, (2000, count))
    fits = [calibration_for(scores, rate) for scores in 1 / (1 + np.exp(-odds))]
    thresholds = np.array([fit["threshold"] for fit in fits])
    flagged = np.exp(-np.log(thresholds / (1 - thresholds)) / 0.3)
    assert flagged.mean() == pytest.approx(rate, rel=0.1)
    assert ("warnings" in fits[0]) == (count < 1 / rate - 1)


@pytest.mark.parametrize("count", [1, 5, 200])
@pytest.mark.parametrize("score", [0, 0.3])
def test_equal_good_images_all_pass(count, score):
    assert score < calibration_for(np.full(count, score, np.float32), 0.02)["threshold"] < 0.31


@pytest.mark.parametrize("good", [[0.31], [0.25, 0.48], [0.2, 0.3, 0.4, 0.51]])
def test_a_few_good_parts_give_a_threshold_just_above_the_usual_scores(good):
    records = {"score": np.array(good), "label": np.zeros(len(good))}
    assert 0.51 < AnomalyDetection().calibrate(records, None)["threshold"] < 0.55


def parts(good, defects):
    labels = np.array([0] * good + [1] * defects)
    masks = np.ones((len(labels), 4, 4), np.uint8) * labels[:, None, None].astype(np.uint8)
    source = ArraySource({"image": masks[..., None], "mask": masks}, labels)
    return Dataset(train=source, class_names=("good", "defect"))


def test_data_without_defects_is_pointed_to_patchcore():
    with pytest.raises(UserError, match="--model patchcore"):
        DefectDetection().check_training_split(parts(4, 0))


@pytest.mark.parametrize("defects, way", [(3, "--model patchcore"), (30, "--pretrained")])
def test_defects_without_masks_are_pointed_to_a_way_that_works(defects, way):
    assert DefectDetection().check_training_split(parts(4, defects)) == []
    (note,) = DefectDetection().check_training_split(with_few_masks(parts(4, defects), 0, 0))
    assert way in note


def test_a_model_near_chance_is_called_so():
    assert "little better than chance" in chance_warnings({"auroc": 0.54})[0]
    assert chance_warnings({"auroc": 0.9}) == chance_warnings({"auroc": None}) == []
