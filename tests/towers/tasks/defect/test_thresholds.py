import numpy as np
import pytest

from towers.config.settings import Settings
from towers.tasks.defect.anomaly import AnomalyDetection
from towers.tasks.defect.detection import DefectDetection
from towers.tasks.defect.guard.limits import CAUSE


def scores_of(odds):
    return 1 / (1 + np.exp(-np.asarray(odds, float)))


def odds_of(scores):
    return np.log(scores / (1 - scores))


def records(good, defects=(), **more):
    labels = np.array([0] * len(good) + [1] * len(defects))
    return {"score": np.array([*good, *defects], float), "label": labels, **more}


def for_rate(good, rate=0.02, defects=(), **more):
    task = DefectDetection().for_run(Settings(false_alarm_rate=rate), ())
    return task.calibrate(records(good, defects, **more), None)


def fitted(good, defects, recall=None, **more):
    return DefectDetection().calibrate(records(good, defects, **more), recall)


def true_rates(count, rate):
    """Of many runs, each with `count` good validation images."""
    odds = np.random.default_rng(0).exponential(0.5, (2000, count))
    thresholds = np.array([for_rate(scores, rate)["threshold"] for scores in scores_of(odds)])
    return np.exp(-odds_of(thresholds) / 0.5)


@pytest.mark.parametrize("count, rate", [(199, 0.02), (49, 0.1)])
def test_new_good_images_are_flagged_at_about_the_wanted_rate(count, rate):
    assert true_rates(count, rate).mean() == pytest.approx(rate, rel=0.1)


@pytest.mark.parametrize("count", [8, 20, 60])
def test_an_estimate_keeps_the_rate_in_most_runs(count):
    rates = true_rates(count, 0.02)
    assert 0.005 < rates.mean() < 0.012 and np.mean(rates <= 0.02) > 0.8


def test_too_few_images_for_a_rate_give_an_estimate_and_the_rate_that_they_support():
    good = scores_of(np.random.default_rng(0).normal(size=199))
    assert for_rate(good)["threshold_source"] == "false alarm rate 0.02 on validation data"
    source = for_rate(good[:19])["threshold_source"]
    assert source.startswith("an estimate") and source.endswith("support a rate of 0.05")


@pytest.mark.parametrize("count", [1, 5, 200])
@pytest.mark.parametrize("score", [0, 0.3])
def test_equal_good_images_all_pass(count, score):
    assert score < for_rate(np.full(count, score, np.float32))["threshold"] < 1


@pytest.mark.parametrize("good", [[0.31], [0.4, 0.41, 0.42, 0.43]])
def test_a_few_alike_good_parts_give_a_threshold_a_little_above_the_usual_scores(good):
    assert 0.51 < AnomalyDetection().calibrate(records(good), None)["threshold"] < 0.56


@pytest.mark.parametrize("count", [4, 8, 16])
@pytest.mark.parametrize("spread", [0.1, 0.3])
def test_a_few_good_parts_that_also_set_the_scale_keep_the_rate(count, spread):
    rng, rates = np.random.default_rng(0), []
    for own, new in zip(*(rng.normal(0, spread, (100, n)) for n in (count, 500)), strict=True):
        usual = np.quantile(own, 0.9)
        fitted = AnomalyDetection().calibrate(records(scores_of(own - usual)), None)
        rates.append(np.mean(scores_of(new - usual) >= fitted["threshold"]))
    assert np.mean(rates) < 0.03


@pytest.mark.parametrize("count", [10, 25, 60, 200])
@pytest.mark.parametrize("seed", range(5))
def test_one_defect_among_the_good_images_barely_moves_it(count, seed):
    good = scores_of(np.random.default_rng(seed).normal(-0.3, 0.12, count))
    clean, spoilt = (
        AnomalyDetection().calibrate(records(scores), None)["threshold"]
        for scores in (good, [*good, 0.93])
    )
    assert spoilt == pytest.approx(clean, abs=0.02)


def test_neither_do_two_among_thirty():
    good = scores_of(np.random.default_rng(0).normal(-0.3, 0.12, 30))
    assert AnomalyDetection().calibrate(records([*good, 0.9, 0.93]), None)["threshold"] < 0.55


def test_few_sure_defects_leave_it_near_the_good_images_and_many_move_it_further():
    rng = np.random.default_rng(0)
    good, defects = scores_of(rng.normal(-8, 0.4, 20)), scores_of(rng.normal(8, 0.4, 200))
    few, many = (fitted(good, defects[:count])["threshold"] for count in (2, 200))
    assert good.max() < few < 0.02 < many < 0.5


def test_a_wrong_label_of_either_kind_leaves_the_verdicts_alone():
    rng = np.random.default_rng(0)
    good, defects = scores_of(rng.normal(-8, 0.4, 40)), scores_of(rng.normal(4, 1, 6))
    for given in ([*good, 0.999], defects), (good, [*defects, good.min()]):
        assert good.max() < fitted(*given)["threshold"] < defects.min()


def test_overlapping_scores_get_nearly_the_fewest_errors():
    rng = np.random.default_rng(0)
    good, defects = (scores_of(rng.normal(mean, 2, 5000)) for mean in (-3, 2))

    def errors(threshold):
        return np.sum(good >= threshold) + np.sum(defects < threshold)

    threshold = fitted(good[:100], defects[:100])["threshold"]
    assert errors(threshold) < 1.1 * errors(scores_of(-0.5))


def test_a_recall_says_what_its_defects_support():
    good, defects = np.full(30, 0.001), np.linspace(0.5, 0.9, 99)
    assert fitted(good, defects, 0.9)["threshold_source"] == "recall 0.9 on validation data"
    few = fitted(good, defects[:3], 0.9)
    assert few["threshold_source"].endswith("support a recall of 0.75") and few["threshold"] < 0.1


def test_images_that_no_threshold_can_change_have_no_say():
    good, defects = [*np.linspace(0.01, 0.02, 20), *[0.8] * 5], [0.6, 0.7]
    is_odd = np.array([0] * 20 + [1] * 5 + [0] * 2)
    specks = {"regions": np.stack([1 - is_odd] * 2, 1)}  # All are smaller than --min_area.
    assert for_rate(good, 0.1, defects)["threshold"] > 0.8
    for more in (specks, {CAUSE: is_odd}):
        assert for_rate(good, 0.1, defects, **more)["threshold"] < 0.1
