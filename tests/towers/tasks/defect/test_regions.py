"""Regions and the figures over pixels, without a run."""

import cv2
import numpy as np
import pytest
import tensorflow as tf
from sklearn.metrics import roc_auc_score

from towers.config.settings import Settings
from towers.data.geometry.frames import Frame
from towers.tasks.defect.detection import DefectDetection
from towers.tasks.defect.pixel_ranking import count_pixels, pixel_auroc
from towers.tasks.defect.regions import FIELDS, PLACES, find_regions
from towers.tasks.scores import flagged_at, lowest_flagged

FRAME = Frame((40, 80), (40, 80))  # A cell of HEAT is 4 pixels high and 8 wide.
HEAT = np.full((10, 10), 0.01, np.float32)
HEAT[1:3, 1:4], HEAT[3, 4], HEAT[8, 8], HEAT[6, 0] = 0.8, 0.6, 0.9, 0.4


def decided(heat, score=1.0, min_area=0, frame=FRAME, **maps):
    """One picture's prediction, with all that the task makes of it."""
    task = DefectDetection().for_run(Settings(min_area=min_area), ())
    found = {"score": np.float32(score), "mask": heat, "frame": np.float32(frame).ravel(), **maps}
    found |= {"unusable_cause": np.int32(0)}
    more = task.decide({k: tf.constant(v)[None] for k, v in found.items()}, {"threshold": 0.5})
    return task, found | {name: rows[0].numpy() for name, rows in more.items()}


def rows_of(heat, **options):
    task, found = decided(heat, **options)
    return task.defects(found)


def test_regions_are_in_the_pictures_pixels_and_the_strongest_comes_first():
    kinds = np.zeros((5, 5, 2), np.float32)
    kinds[:, :3, 1], kinds[:, 3:, 0] = 1, 1
    assert rows_of(HEAT, kinds=kinds) == [
        ("1", pytest.approx(0.9), 64, 32, 8, 4, 32),
        ("2", pytest.approx(0.8), 8, 4, 32, 12, 7 * 32),
    ]
    assert [len(rows_of(HEAT, min_area=n)) for n in (32, 33, 225)] == [2, 1, 0]


def test_a_faint_map_has_only_its_strongest_region():
    assert [row[2:6] for row in rows_of(HEAT / 4)] == [(64, 32, 8, 4)]


def test_a_prediction_that_only_shares_a_maps_name_is_passed_over():
    assert rows_of(HEAT, kinds=np.ones(3), outline=np.ones(4)) == rows_of(HEAT)


def test_what_saw_only_the_mirror_is_no_region():
    assert [row[2:6] for row in rows_of(HEAT, frame=Frame((20, 60), (40, 80)))] == [(8, 4, 32, 12)]


@pytest.mark.parametrize(("score", "cell"), [(np.nan, 0), (0.9, np.nan)])
def test_a_nan_is_never_good(score, cell):
    found = decided(np.where(HEAT.max() == HEAT, np.float32(cell), HEAT), score)[1]
    assert found["verdict"] and not found["usable"] and not found["region_total"]


@pytest.mark.parametrize("min_area", [0, 40, 10_000])
@pytest.mark.parametrize("score", [0.2, 0.7])
@pytest.mark.parametrize("strength", [0, 0.1, 1])
def test_verdict_regions_and_overlay_agree(strength, score, min_area):
    task, found = decided(HEAT * np.float32(strength), score, min_area)
    rows = task.defects(found)
    red = task.overlay(np.zeros((40, 80, 1), np.uint8), found, ())[..., 0] > 0
    assert (task.columns(found, {"threshold": 0.5}, ())["verdict"] == "defective") == bool(rows)
    assert red.sum() == sum(row[-1] for row in rows)
    assert all(row[-1] >= min_area for row in rows)
    assert bool(rows) == (score > 0.5) or min_area
    assert not rows or score > 0.5


def test_the_regions_are_opencvs_components_however_many():
    rng = np.random.default_rng(0)
    noise = [cv2.blur(rng.random((40, 36), np.float32), (n % 3 + 1,) * 2) for n in range(12)]
    heat = np.stack([(each / each.max()) ** (1 + n % 4) for n, each in enumerate(noise)])
    heat[1], heat[3] = heat[1] > 0.5, (np.indices((40, 36)).sum(0) % 2) * 0.8
    heat[4] = 0
    heat[4, ::2], heat[4, 1::4, 0], heat[4, 3::4, -1] = 1, 1, 1  # One long, winding line.
    frames, flagged = np.float32([[80, 108, 80, 108]] * 12), np.arange(12) != 5
    found = find_regions(*map(tf.constant, (heat, frames, flagged)), None, min_area=7)
    found = {name: rows.numpy() for name, rows in found.items()}
    assert found["total"][5] == 0 and found["total"].max() > PLACES
    for n in np.flatnonzero(flagged):
        _, cells, stats, _ = cv2.connectedComponentsWithStats((heat[n] >= 0.5).astype(np.uint8))
        wanted = [
            (0, heat[n][cells == number].max(), *row * [3, 2, 3, 2, 6])
            for number, row in enumerate(stats)
            if number and row[4] > 1
        ]
        table, total = np.column_stack([found[name][n] for name in FIELDS]), found["total"][n]
        assert sorted(map(tuple, table[:total])) == sorted(wanted)
        assert (np.diff(table[:total, 1]) <= 0).all() and (table[total:] == [-1, *[0] * 6]).all()


def test_a_graph_cuts_scores_where_predict_does():
    for threshold in (0.1, 0.3, 0.5, -0.7):
        lowest = lowest_flagged(threshold)
        assert flagged_at(lowest, threshold)
        assert not flagged_at(np.nextafter(lowest, np.float32(-1)), threshold)


@pytest.mark.parametrize("power", [0.1, 1, 30])
def test_pixel_auroc_from_histograms_is_that_of_all_pixels(power):
    rng = np.random.default_rng(0)
    truth, counts = rng.random((2, 100, 100)) < [[[0.1]], [[0.9]]]
    heat = (0.2 + 0.6 * rng.random(truth.shape, np.float32) + 0.2 * truth) ** power
    exact = roc_auc_score(truth[counts], heat[counts])
    assert pixel_auroc(count_pixels(heat, truth, counts)) == pytest.approx(exact, abs=2e-4)
    assert pixel_auroc(count_pixels(heat, truth & False, counts)) is None
