import numpy as np
import pytest

from towers import Stage
from towers.data.feeding.augmentation import augment, load_size

SIZE = (48, 32)


def augmented(keys, **settings):
    """A bright block on dark ground, which the mask marks as class 7."""
    stage = Stage("s", **settings)
    mask = np.zeros((len(keys), *load_size(SIZE, stage)), np.uint8)
    mask[:, 30:40, 12:22] = 7
    batch = {"image": (mask[..., None] * 25 + 20).astype(np.uint8), "mask": mask}
    return augment(batch, np.array(keys), stage, SIZE)


@pytest.mark.parametrize("kind", ["flip", "flip_vertical", "shift", "scale", "rotate", "crop"])
def test_image_and_mask_move_together_and_classes_are_never_blended(kind):
    batch = augmented(range(20), augment=kind)
    assert batch["image"].shape == (20, *SIZE, 1)
    assert set(np.unique(batch["mask"])) == {0, 7}
    assert ((batch["image"][..., 0] > 107) != (batch["mask"] > 0)).mean() < 0.003
    assert len({mask.tobytes() for mask in batch["mask"]}) > 1


def test_a_sample_depends_on_its_key_alone():
    everything = "flip,flip_vertical,shift,scale,rotate,crop,contrast"
    alone, among = augmented([5], augment=everything), augmented([3, 5, 9], augment=everything)
    assert (alone["image"][0] == among["image"][1]).all()
    assert (alone["image"][0] != among["image"][0]).any()


def test_contrast_leaves_the_mask_alone():
    batch = augmented(range(8), augment="contrast")
    assert len({image.max() for image in batch["image"]}) > 4
    assert (batch["mask"] == augmented(range(8))["mask"]).all()


def test_a_window_always_holds_some_of_the_mask():
    batch = augmented(range(50), window="12x64", augment="scale")
    assert batch["mask"].shape == (50, 12, 32)
    assert batch["mask"].any(axis=(1, 2)).all()


@pytest.mark.parametrize("kinds", ["scale,shift", "scale,rotate"])
@pytest.mark.parametrize("window", [None, "12x12"])
def test_a_defect_at_the_edge_is_never_cropped_away(window, kinds):
    mask = np.zeros((200, *SIZE), np.uint8)
    mask[:, 1:4, -4:-1] = 1
    stage = Stage("s", augment=kinds, window=window)
    batch = augment({"image": mask[..., None], "mask": mask}, np.arange(200), stage, SIZE)
    assert batch["mask"].any(axis=(1, 2)).all()


def test_dilation_widens_the_mask_on_every_side():
    rows, columns = np.nonzero(augmented([0], mask_dilation=2)["mask"][0])
    assert (rows.min(), rows.max(), columns.min(), columns.max()) == (28, 41, 10, 23)
