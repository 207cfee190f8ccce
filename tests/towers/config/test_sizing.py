import numpy as np
import pytest

from towers.config.settings import Settings
from towers.config.sizing import misfit_notes, size_warnings, sized
from towers.data.adapters.arrays import ArraySource
from towers.data.geometry.roi import Roi
from towers.data.scan.sizes import Sizes, measure_sizes
from towers.inference.framing import Framing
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
    (warning,) = size_warnings(data, settings.image_size, settings.scale)
    assert f"{defect[0]} pixels wide and {defect[1]} long" in warning and "--tile" in warning


def test_strips_without_masks_and_upright_ones_among_them_are_named():
    data = Sizes(
        np.array([(2048, 16384)] * 9 + [(16384, 2048)]), *np.zeros((3, 0)), np.zeros((0, 2))
    )
    settings = sized(Settings(), PatchCore(), data)
    waste, blind = size_warnings(data, settings.image_size, settings.scale)
    assert "fills only 12%" in waste and "under 45 pixels" in blind


def test_new_pictures_that_do_not_fit_the_input_or_the_roi_are_named():
    framing = Framing(scale=1, roi=Roi(np.zeros((64, 256), bool)))
    new = {"same": (64, 256), "half": (32, 128), "long": (64, 4096)}
    shrunk, stretched = misfit_notes(new, (120, 256), framing)
    assert "16.0 times" in shrunk and "defects: long." in shrunk and stretched.endswith(": long.")


def test_squashed_and_oversized_images_are_named():
    data = sizes([(300, 200), (200, 300)])
    assert "2.2 times" in size_warnings(data, (256, 256), None)[0]
    assert "1 of 2 images" in size_warnings(data, (304, 200), 1)[0]
    assert size_warnings(data, (304, 304), 1) == []
    assert size_warnings(sizes([(300, 200)], (2, 2)), (304, 200), 1) == []
