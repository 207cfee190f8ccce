"""Tiles, training windows and the region of interest, without a model."""

import numpy as np
import pytest
import tensorflow as tf

from tests.region_kit import BRIGHT, Pictures, picture
from towers import UserError
from towers.data.feeding.windows import Windows
from towers.data.geometry.roi import Roi, blanked
from towers.data.geometry.tile_ops import Tiles
from towers.data.geometry.tiles import Tiling, window_of


def joined(image, tile, predict):
    """By the predictor's tiles, which must be the windows that training cuts."""
    corners = Tiling(image.shape[:2], tile).corners()
    tiles, seen = Tiles(tile).cut(tf.constant(image[None]), tf.range(len(corners)), None)
    assert (
        tiles.numpy() == [window_of({"image": image}, c, tile, None)["image"] for c in corners]
    ).all()
    found = {
        "map": tf.constant(np.stack(list(map(predict, tiles.numpy())))),
        "score": seen,
        "seen": seen,
    }
    return Tiles(tile).join(found, tf.constant(image.shape[:2]))["map"][0].numpy()


@pytest.mark.parametrize("size", [(1, 1), (64, 96), (65, 97), (100, 700), (333, 130)])
def test_tiles_join_to_the_map_of_the_whole_picture(size):
    image = np.random.default_rng(0).random((*size, 1), np.float32)
    cells = joined(image, (64, 96), lambda tile: tile[::2, ::2, 0])
    wanted = image[::2, ::2, 0]
    np.testing.assert_allclose(cells[: len(wanted), : wanted.shape[1]], wanted, atol=1e-6)


def test_tiles_with_statistics_of_their_own_leave_no_seam():
    ramp = np.tile(np.linspace(0, 1, 2048, dtype=np.float32), (256, 1))[..., None]
    cells = joined(ramp, (256, 256), lambda tile: (tile - tile.mean())[..., 0])
    butted = ramp[0, 255, 0] - ramp[0, 0, 0]  # The step between two tiles that only touch.
    assert np.abs(np.diff(cells, axis=1)).max() < butted / 25


def test_a_map_whose_cells_do_not_line_up_is_refused():
    with pytest.raises(UserError, match="do not line up"):
        joined(np.zeros((200, 200, 1), np.float32), (96, 96), lambda tile: tile[:11, :11, 0])


def test_a_window_is_defective_just_if_it_holds_a_defect_that_is_inspected():
    outside = np.zeros((20, 40), bool)
    outside[:, 20:] = True
    defects = [(30, 50, 3, 3, BRIGHT), (300, 50, 3, 3, BRIGHT)]
    source = Pictures([picture((200, 400), *defects[:n]) for n in (0, 2)])
    windows = Windows(source, (64, 64), Roi(outside), cache_bytes=0)
    samples = list(map(windows.get, range(len(windows))))
    assert [int(each["image"].max() == BRIGHT) for each in samples] == windows.labels.tolist()
    assert [int(each["label"]) for each in samples] == windows.labels.tolist()
    assert all((each["kind"] == 1) == each["mask"].any() for each in samples)
    places = {tuple(np.argwhere(each["mask"])[0]) for each in samples if each["label"]}
    assert len(places) >= 8
    assert max(int(name.split()[-1].split(",")[0]) for name in windows.names) == 192


def test_windows_need_masks():
    class Unmarked(Pictures):
        def get(self, index):
            return {"image": self.images[index]}

    source = Unmarked([picture((70, 70)), picture((70, 70), (1, 1, 4, 4, BRIGHT))])
    with pytest.raises(UserError, match="--tile needs masks"):
        Windows(source, (64, 64), None, 0)


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_nothing_outside_the_roi_reaches_the_model(dtype):
    outside = np.ones((9, 9), bool)
    outside[2:7, 2:7] = False
    left_out = Roi(outside).outside_of((4, 4), (4, 6))
    assert (~left_out).sum(1).tolist() == [0, 3, 3, 0]  # Two whole pixels, and a mirrored one.
    images = [np.where(left_out, level, 100).astype(dtype)[..., None] for level in (0, 255)]
    assert all((blanked({"image": image}, left_out)["image"] == 100).all() for image in images)
