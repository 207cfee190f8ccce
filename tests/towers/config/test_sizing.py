import numpy as np
import pytest

from towers.config.settings import Settings
from towers.config.sizing import loss_of_defects, size_warnings, sized, sized_for
from towers.data.adapters.arrays import ArraySource
from towers.data.scan.sizes import Sizes, measure_sizes
from towers.errors import UserError
from towers.models.patchcore import PatchCore
from towers.models.segdecnet import SegDecNet


def sizes(images, defect=(40, 40)):
    """One rectangular defect an image."""
    each = np.ones(len(images))
    measures = (np.prod(defect) * each, max(defect) * each, min(defect) * each)
    return Sizes(np.array(images), *measures, np.array(images, float))


@pytest.mark.parametrize(
    "images, defect, scale, size",
    [
        ([(1280, 512)], (40, 40), 0.5, (640, 256)),
        ([(1280, 512)], (10, 10), 0.8, (1024, 416)),  # Small defects hold the scale up.
        ([(256, 4096)], (4, 4), 1, (256, 4096)),
        ([(300, 200), (200, 300)], (40, 40), 1, (304, 304)),
        ([(100, 100)] * 30 + [(4000, 4000)], (40, 40), 1, (104, 104)),
        ([(36, 18)], (4, 4), 2, (72, 40)),
    ],
)
def test_the_scale_follows_images_and_defects(images, defect, scale, size):
    settings = sized(Settings(), SegDecNet(), sizes(images, defect))
    assert (settings.scale, settings.image_size) == (scale, size)


def test_crumbs_around_a_defect_are_no_defects_but_a_lone_speck_is():
    masks = np.zeros((2, 20, 20), np.uint8)
    masks[0, 5:15, 5:15] = masks[:, 2, 2] = 1
    source = ArraySource({"image": masks[..., None], "mask": masks}, np.ones(2, int))
    assert measure_sizes(source).areas.tolist() == [100, 1]


def test_what_is_given_wins():
    class Sized(SegDecNet):
        def image_size(self, typical):
            return 96, 96

    data = sizes([(1280, 512)])
    assert sized(Settings(scale=0.25), PatchCore(), data).image_size == (320, 128)
    assert sized(Settings(image_size=(96, 96)), SegDecNet(), data).scale is None
    assert sized(Settings(), Sized(), data) == Settings()


@pytest.mark.parametrize(
    "image, defect", [((3648, 5472), (6, 6)), ((2048, 16384), (2, 400))], ids=["specks", "hairs"]
)
def test_lost_defects_are_named_with_their_size(image, defect):
    data = sizes([image], defect)
    settings = sized(Settings(), SegDecNet(), data)
    loss = loss_of_defects(data, settings.image_size, settings.scale)
    assert f"{defect[0]} pixels wide and {defect[1]} long" in loss


def test_strips_without_masks_and_upright_ones_among_them_are_named():
    data = Sizes(
        np.array([(2048, 16384)] * 9 + [(16384, 2048)]), *np.zeros((3, 0)), np.zeros((0, 2))
    )
    settings = sized(Settings(), PatchCore(), data)
    (waste,) = size_warnings(data, settings.image_size, settings.scale)
    blind = loss_of_defects(data, settings.image_size, settings.scale)
    assert "fills only 12%" in waste and "under 43 pixels" in blind


def specks(with_masks):
    """4x4 pixels in 2200x2200."""
    masks = np.zeros((2, 2200, 2200), np.uint8)
    masks[1, 700:704, 900:904] = 1
    arrays = {"image": masks} | ({"mask": masks} if with_masks else {})
    return ArraySource(arrays, np.arange(2))


def test_a_run_whose_defects_would_vanish_tiles_by_itself_unless_the_user_has_chosen(capsys):
    settings = sized_for(specks(True), Settings(), SegDecNet())
    assert (settings.tile, settings.image_size, settings.scale) == ((256, 256), (256, 256), None)
    assert "So the run uses tiles of 256x256" in capsys.readouterr().err
    assert sized_for(specks(True), Settings(scale=0.25), SegDecNet()).tile is None
    assert "1 of 1 measured defects away" in capsys.readouterr().err


def test_without_masks_a_strong_shrink_needs_the_users_choice():
    with pytest.raises(UserError, match=r"choose: --scale 0\.184 shrinks them so.*--tile"):
        sized_for(specks(False), Settings(), PatchCore())
    assert sized_for(specks(False), Settings(scale=0.175), PatchCore()).image_size == (392, 392)


def test_squashed_and_oversized_images_are_named():
    data = sizes([(300, 200), (200, 300)])
    assert "2.2 times" in size_warnings(data, (256, 256), None)[0]
    assert "1 of 2 images" in size_warnings(data, (304, 200), 1)[0]
    assert size_warnings(data, (304, 304), 1) == []
    assert size_warnings(sizes([(300, 200)], (2, 2)), (304, 200), 1) == []
