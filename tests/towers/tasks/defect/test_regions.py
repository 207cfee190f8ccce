"""Regions and the figures over pixels, without a run."""

import cv2
import numpy as np
import pytest
import tensorflow as tf
from sklearn.metrics import roc_auc_score

from towers.data.geometry.frames import Frame
from towers.tasks.defect.detection import DefectDetection
from towers.tasks.defect.pixel_ranking import count_pixels, pixel_auroc
from towers.tasks.defect.region_ops import MOST_REGIONS, region_tensors
from towers.tasks.defect.regions import find_regions
from towers.tasks.scores import flagged_at, lowest_flagged

FRAME = Frame((40, 80), (40, 80))  # A cell of HEAT is 4 pixels high and 8 wide.
HEAT = np.full((10, 10), 0.01, np.float32)
HEAT[1:3, 1:4], HEAT[3, 4], HEAT[8, 8], HEAT[6, 0] = 0.8, 0.6, 0.9, 0.4


def test_regions_are_in_the_pictures_pixels_and_the_strongest_comes_first():
    kinds = np.zeros((5, 5, 2), np.float32)
    kinds[:, :3, 1], kinds[:, 3:, 0] = 1, 1
    regions = find_regions(HEAT, FRAME, kinds)
    assert regions.scores == pytest.approx([0.9, 0.8])
    assert regions.boxes.tolist() == [[64, 32, 8, 4], [8, 4, 32, 12]]
    assert (regions.areas.tolist(), regions.kinds.tolist()) == ([32, 7 * 32], [0, 1])
    assert FRAME.blocky(regions.cells).sum() == regions.areas.sum()
    assert [len(find_regions(HEAT, FRAME, min_area=n)) for n in (32, 33, 225)] == [2, 1, 0]


def test_a_faint_map_has_only_its_strongest_region():
    assert find_regions(HEAT / 4, FRAME).boxes.tolist() == [[64, 32, 8, 4]]


def test_a_prediction_that_only_shares_a_maps_name_is_passed_over():
    found = {"score": np.float32(1), "mask": HEAT, "kinds": np.ones(3), "outline": np.ones(4)}
    assert DefectDetection().decide(found, {"threshold": 0.5})["region_area"].tolist() == [1, 7]


def test_what_saw_only_the_mirror_is_no_region():
    regions = find_regions(HEAT, Frame.on_input((20, 60), (10, 30), (20, 40)))
    assert regions.boxes.tolist() == [[8, 4, 32, 12]]


@pytest.mark.parametrize("min_area", [0, 40, 10_000])
@pytest.mark.parametrize("score", [0.2, 0.7])
@pytest.mark.parametrize("strength", [0, 0.1, 1])
def test_verdict_regions_and_overlay_agree(strength, score, min_area):
    task, calibration = DefectDetection().for_run((), min_area), {"threshold": 0.5}
    found = {"score": np.float32(score), "mask": HEAT * strength, "frame": FRAME.as_array()}
    found |= task.decide(found, calibration)
    rows = task.defects(found)
    red = task.overlay(np.zeros((40, 80, 1), np.uint8), found, ())[..., 0] > 0
    assert (task.columns(found, calibration, ())["verdict"] == "defective") == bool(rows)
    assert red.sum() == sum(row[-1] for row in rows)
    assert all(row[-1] >= min_area for row in rows)
    assert bool(rows) == (score > 0.5) or min_area
    assert not rows or score > 0.5


def test_a_graph_finds_the_same_regions():
    rng = np.random.default_rng(0)
    noise = [cv2.blur(rng.random((40, 36), np.float32), (n % 3 + 1,) * 2) for n in range(12)]
    heat = np.stack([each ** (1 + n % 4) for n, each in enumerate(noise)])
    heat[1], heat[2], heat[3] = heat[1] > 0.5, 0, (np.indices((40, 36)).sum(0) % 2) * 0.7
    heat[4], heat[6] = 0, -heat[6]
    heat[4, ::2], heat[4, 1::4, 0], heat[4, 3::4, -1] = 1, 1, 1  # One long, winding line.
    sizes = rng.integers(10, 300, (12, 2)).tolist()
    frames = [Frame.on_input(size, (150, 144 - n), (160, 144)) for n, size in enumerate(sizes)]
    kinds, flagged = rng.random((12, 10, 9, 3), np.float32), np.arange(12) != 5
    given = (heat, np.stack([frame.as_array() for frame in frames]), flagged, kinds)
    found = {k: v.numpy() for k, v in region_tensors(*map(tf.constant, given), min_area=3).items()}
    counts = found["present"].sum(1)
    assert counts[5] == 0 and counts.max() == MOST_REGIONS
    for n in np.flatnonzero(flagged):
        regions = find_regions(heat[n], frames[n], kinds[n], min_area=3)
        wanted = np.column_stack([regions.scores, regions.boxes, regions.areas, regions.kinds])
        names = ("score", "x", "y", "width", "height", "area", "kind")
        table = np.column_stack([found[name][n] for name in names])
        np.testing.assert_array_equal(table[: counts[n]], wanted[:MOST_REGIONS])
        assert not table[counts[n] :].any()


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
