import numpy as np
import pytest

from towers.inference.evaluator import Evaluation
from towers.inference.pooling import bootstrap_interval, pool


def test_each_sample_keeps_its_folds_threshold():
    folds = [
        Evaluation({"index": np.arange(n)}, {"loss": loss}, {}) for n, loss in ((1, 4), (3, 0))
    ]
    evaluation, calibration = pool(folds, [{"threshold": t, "source": "F1"} for t in (0.2, 0.7)])
    assert calibration["threshold"].tolist() == [0.2, 0.7, 0.7, 0.7]
    assert calibration["source"] == "F1" and evaluation.means == {"loss": 1}


def test_the_interval_counts_groups_not_samples():
    values = np.repeat(np.arange(100) % 2, 9)
    low, high = bootstrap_interval(lambda rows: values[rows].mean(), np.arange(900) // 9, 0)
    assert (low, high) == pytest.approx((0.5 - 1.96 * 0.05, 0.5 + 1.96 * 0.05), abs=0.015)
