import numpy as np
import pytest

from towers import UserError
from towers.data.adapters.arrays import ArraySource
from towers.data.source import Dataset
from towers.data.splits.few_masks import with_few_masks
from towers.tasks.defect.advice import chance_warnings
from towers.tasks.defect.detection import DefectDetection


def parts(good, defects):
    labels = np.array([0] * good + [1] * defects)
    masks = np.ones((len(labels), 4, 4), np.uint8) * labels[:, None, None].astype(np.uint8)
    source = ArraySource({"image": masks[..., None], "mask": masks}, labels)
    return Dataset(train=source, class_names=("good", "defect"))


def test_data_without_defects_is_pointed_to_the_memory():
    with pytest.raises(UserError, match="--pretrained auto"):
        DefectDetection().check_training_split(parts(4, 0))


@pytest.mark.parametrize("defects, way", [(3, "Draw their masks"), (30, "--pretrained")])
def test_defects_without_masks_are_pointed_to_a_way_that_works(defects, way):
    assert DefectDetection().check_training_split(parts(4, defects)) == []
    (note,) = DefectDetection().check_training_split(with_few_masks(parts(4, defects), 0, 0))
    assert way in note


def test_a_model_near_chance_is_called_so():
    assert "little better than chance" in chance_warnings({"auroc": 0.54})[0]
    assert chance_warnings({"auroc": 0.9}) == chance_warnings({"auroc": None}) == []
