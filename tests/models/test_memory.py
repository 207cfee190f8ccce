"""The parts of the memory that need no network."""

import cv2
import numpy as np
import pytest

from towers import Dataset
from towers.data.adapters.arrays import ArraySource
from towers.data.splits.held_out import Numbered, for_validation
from towers.engine.feature_store import Cropped, FeatureStore
from towers.models.memory import bank, poses, weighing


def distances(kept, patches):
    rows = (patches - kept["mean"]) @ kept["basis"]
    rows = np.column_stack([rows, (rows**2).sum(1), np.ones(len(rows))])
    return np.sqrt((rows @ kept["factors"]).min(1).clip(0))


def test_it_keeps_rare_patches():
    patches = np.random.default_rng(0).normal(0, 0.01, (500, 8)).astype(np.float32)
    patches[[7, 207, 407], :3] += np.eye(3)
    kept = bank.remember(patches, np.arange(500) // 100 + 1, 20)
    assert distances(kept, patches[[7, 207, 407]]).max() < 0.01
    assert distances(kept, -patches[[7]]) > distances(kept, patches).max()


@pytest.mark.parametrize("value", [0, 1])
def test_identical_pictures_leave_each_part_another_to_compare_with(value):
    kept = bank.remember(np.full((4, 8), value, np.float32), np.array([1, 1, 2, 2]), 2)
    assert set(kept["owners"]) == {1, 2} and all(np.isfinite(x).all() for x in kept.values())
    assert distances(kept, np.full((1, 8), value + 0.5)) > 10 * bank.LEAST_DISTANCE


def bolt(angle, shift=0):
    image = np.full((128, 128), 200, np.uint8)
    image[58:70, 30:95], image[48:80, 30:42] = 60, 40
    matrix = cv2.getRotationMatrix2D((63.5, 63.5), angle, 1)
    matrix[0, 2] += shift
    return cv2.warpAffine(image, matrix, (128, 128), borderValue=200)[..., None]


def weave(seed):
    noise = np.random.default_rng(seed).normal(120, 20, (128, 128))
    return cv2.blur(noise, (9, 1)).astype(np.uint8)[..., None]


@pytest.mark.parametrize(
    "images, turn, shift",
    [
        ([bolt(a) for a in (0, 100, 230, 310)], (180, 180), (0.01, 0.04)),
        ([bolt(a) for a in (0, 20, 0, 20)], (5, 20), (0.01, 0.04)),
        ([bolt(0, s) for s in (-4, 4, -4, 4)], (0, 0), (0.05, 0.08)),
        ([bolt(0)] * 4, (0, 0), (0.01, 0.01)),
        ([weave(n) for n in range(4)], (0, 0), (0.01, 0.01)),
        ([np.zeros((9, 400, 3), np.uint8)] * 2, (0, 0), (0.01, 0.01)),
    ],
)
def test_copies_move_as_far_as_the_parts_do(images, turn, shift):
    found = poses.pose_ranges(images)
    assert turn[0] <= found[0] <= turn[1] and shift[0] <= found[1] <= shift[1]


def test_copies_are_of_good_pictures_and_keep_their_part():
    images = np.stack([bolt(angle) for angle in (0, 100, 230, 310)])
    source = Numbered(ArraySource({"image": images}, np.array([0, 0, 0, 1])), 0)
    samples = list(map((copies := poses.with_copies(source)).get, range(len(copies))))
    assert [one["part_number"] for one in samples] == np.repeat(source.parts[:3], 16).tolist()
    assert len({one["image"].tobytes() for one in samples}) == 48
    np.testing.assert_array_equal(samples[16]["image"], images[1])


@pytest.mark.parametrize("faintest, least, most", [(3, 0, 0.01), (-4, -4.5, -3.5)])
def test_the_memory_gives_way_only_where_it_would_outrank_known_defects(faintest, least, most):
    rng, labels = np.random.default_rng(0), np.repeat([0, 1], [300, 60])
    learnt = np.concatenate([rng.normal(-5, 0.3, 300), np.linspace(faintest, 6, 60)])
    far = rng.normal(0, 0.1, 360)
    gain, shift = weighing.beside(learnt, far, labels)
    assert least - 1e-6 <= gain * np.quantile(far[:300], 0.99) + shift <= most


def parts(labels, groups):
    source = ArraySource({"x": np.arange(len(labels))}, np.array(labels))
    source.groups = list(groups)
    return Numbered(source, 0)


def test_parts_stay_whole_and_defects_spread_over_the_folds():
    source = parts([0] * 12 + [1] * 8, "aabbccddeeffgghhiijj")
    assert (source.parts[::2] == source.parts[1::2]).all() and len(set(source.parts)) == 10
    assert set(source.parts[12:] % 4) == {0, 1, 2, 3}


def test_a_lone_good_part_falls_into_pictures_and_the_defects_stay_whole():
    numbers = parts([0, 0, 1, 1, 1, 1], "aabbcc").parts
    assert numbers[0] != numbers[1] and numbers[2] == numbers[3] != numbers[4] == numbers[5]


def test_a_picture_weighs_as_its_worst_tile():
    rows = np.array([[1, 0, 0.1], [1, 0, 0.5], [2, 0, 0.5], [2, 0, 0.2], [0, 1, 9]])
    fitted = weighing.fit(np.repeat(rows, [50, 1, 1, 50, 1], 0), np.repeat([0, 1, 2], [51, 51, 1]))
    assert fitted["weigh/gain"] * 0.5 + fitted["weigh/shift"] == 0


def test_a_lone_defect_trains_every_head_and_validates_none():
    source = parts([0, 0, 0, 1, 1], "abcdd")
    assert source.parts[3:].tolist() == [0, 0]
    assert for_validation(Dataset(train=source)).labels.tolist() == [0, 0, 0]


def test_a_full_store_keeps_what_the_running_stage_uses():
    maps = [Cropped.of(np.pad(np.ones((2, 2, 1)), [(1, 3), (2, 0), (0, 0)]))]
    assert (maps[0].top, maps[0].left, maps[0].values.nbytes) == (1, 2, 8)
    store = FeatureStore(16)
    for key in (b"a", b"b", b"c"):
        store.offer(key, maps)
    assert store.get(b"c") is None
    store.begin_stage()
    assert store.get(b"a")
    for key in (b"c", b"d"):
        store.offer(key, maps)
    assert [store.get(key) is not None for key in (b"a", b"b", b"c", b"d")] == [1, 0, 1, 0]
