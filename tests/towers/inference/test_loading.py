"""`towers.load`, and what a run and its export make of pictures at another scale."""

import numpy as np
import pytest
import tensorflow as tf

import towers
from tests import inspection_kit as kit
from tests import region_kit
from tests.region_kit import BRIGHT, Patches, listed_regions, picture
from towers import UserError
from towers.tasks.defect.guard.limits import OTHER_SCALE

SIZE = (96, 128)
SPOTTED = picture(SIZE, (40, 24, 8, 8, BRIGHT))
CROWDED = picture(SIZE, *((8 + 12 * (n % 9), 8 + 16 * (n // 9), 4, 4, BRIGHT) for n in range(40)))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("loading")
    data = region_kit.dataset(SIZE, train=region_kit.Pictures([picture(SIZE), SPOTTED, CROWDED]))
    kit.trained(Patches, folder / "run", data, scale=0.5, train_steps=1)
    towers.export(folder / "run", folder / "export")
    return folder


@pytest.fixture(scope="module", params=["run", "export"])
def loaded(request, folder):
    with towers.load(folder / request.param) as predictor:
        yield predictor


def test_frames_of_several_sizes_and_channels_get_their_own_regions(loaded):
    found = loaded.predict([SPOTTED, picture((88, 120)), np.dstack([SPOTTED] * 3)])
    assert found["verdict"].tolist() == [True, False, True] and found["usable"].all()
    boxes = [found[f"region_{name}"][:, 0].tolist() for name in ("x", "y", "area")]
    assert boxes == [[40, 0, 40], [24, 0, 24], [64, 0, 64]]


def test_a_picture_at_another_scale_is_never_good(loaded):
    larger_part = picture((576, 768), (400, 400, 4, 4, BRIGHT))  # Shrunk to fit, it looks clean.
    finer, coarser = np.kron(picture(SIZE), np.ones((2, 2), np.uint8)), picture((48, 64))
    found = loaded.predict([larger_part, finer, coarser])
    assert found["verdict"].all() and not found["usable"].any()
    assert {loaded.unusable_causes[cause] for cause in found["unusable_cause"]} == {OTHER_SCALE}


def test_regions_beyond_the_places_are_counted_and_predict_lists_them(loaded, folder, tmp_path):
    found = loaded.predict([CROWDED])
    assert (found["region_count"], found["region_total"]) == (32, 40)
    towers.predict(folder / "run", kit.save(tmp_path / "a.png", CROWDED), output_dir=tmp_path)
    assert len(listed_regions(tmp_path)["a"]) == 40


@pytest.mark.parametrize(
    ("frames", "words"),
    [
        (SPOTTED, r"Pass \[image\]"),
        ([], "at least one"),
        (["a.png"], "use towers.predict"),
        (np.dstack([SPOTTED] * 4), r"Pass \[image\]"),
        ([(True, SPOTTED)], "Each is an array"),
        ([SPOTTED / 255], "frames of uint8, not float64"),
        ([np.dstack([SPOTTED] * 5)], "has 5 channels"),
        ([np.stack([SPOTTED] * 3)], "those come last"),
    ],
)
def test_what_is_no_list_of_frames_is_refused(loaded, frames, words):
    with pytest.raises(UserError, match=words):
        loaded.predict(frames)


def test_a_wrong_path_a_setting_for_an_export_and_a_closed_predictor_are_refused(folder):
    with pytest.raises(UserError, match="no run folder, and holds no export"):
        towers.load(folder)
    with pytest.raises(UserError, match="give only its path"):
        towers.load(folder / "export", threshold=0.1)
    with towers.load(folder / "run", threshold=1.0) as strict:
        assert not strict.predict([SPOTTED])["verdict"][0]
    with pytest.raises(UserError, match="closed"):
        strict.predict([SPOTTED])


def test_an_export_names_the_input_that_has_a_wrong_size(folder):
    model = tf.saved_model.load(str(folder / "export/1"))
    with pytest.raises(Exception, match=r"(?s)image.*48, ?64, ?1"):
        model.signatures["tensor"](image=tf.zeros([1, 20, 30, 1], tf.uint8))
    with pytest.raises(tf.errors.InvalidArgumentError, match="a side is over 65535"):
        model.signatures["picture"](image=tf.zeros([1, 1, 65_536, 1], tf.uint8))
