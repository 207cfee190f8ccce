import numpy as np
import pytest

from towers import Stage, UserError
from towers.data.feeding.augmentation import load_size, transformed, transforms_of

SIZE = (48, 32)


def augment(batch, keys, stage, size):
    return transformed(batch, keys, transforms_of(stage, size))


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


def test_dilation_keeps_classes_and_ignored_pixels():
    mask = np.array([[[0, 0, 1, 2, 0, 255, 0, 0, 0]]], np.uint8)
    batch = {"image": mask[..., None], "mask": mask}
    widened = augment(batch, np.arange(1), Stage("s", mask_dilation=1), (1, 9))["mask"]
    assert widened.ravel().tolist() == [0, 1, 1, 2, 2, 255, 0, 0, 0]


@pytest.mark.parametrize("kinds", ["flip", "flip_vertical", "shift,rotate", "scale"])
def test_any_array_of_the_images_size_moves_with_it(kinds):
    image = np.random.default_rng(0).random((6, *SIZE, 1), np.float32)
    mask, other = (image[..., 0] * 9).astype(np.uint8), image[:, :5, :, 0]
    batch = {"image": image, "depth": image[..., 0], "mask": mask, "ids": mask * np.int64(2**40)}
    moved = augment(batch | {"other": other}, np.arange(6), Stage("s", augment=kinds), SIZE)
    assert (moved["image"] != image).any() and (moved["other"] == other).all()
    np.testing.assert_allclose(moved["depth"], moved["image"][..., 0], atol=1e-6)
    assert (moved["ids"] == moved["mask"] * np.int64(2**40)).mean() > 0.995


def add_noise(sample, rng):
    return sample | {"x": sample["x"] + rng.normal(size=2)}


def test_an_own_transform_follows_the_key_also_without_images():
    def noise(keys):
        batch, stage = {"x": np.zeros((len(keys), 2), "f")}, Stage("s", augment=("flip", add_noise))
        return augment(batch, np.array(keys), stage, None)["x"]

    among = noise([3, -5, 9])
    assert among.dtype == np.float32 and len(np.unique(among)) == 6
    assert (noise([-5])[0] == among[1]).all()


@pytest.mark.parametrize(
    ("transform", "words"),
    [
        (lambda sample, rng: None, "must return the sample"),
        (lambda sample, rng: sample | {"image": sample["image"] / 255}, "uint8.* into float64"),
        (lambda sample, rng: sample | {"image": sample["image"] + np.int64(99)}, "clip"),
        (lambda sample, rng: sample | {"mask": sample["mask"][1:]}, r"into uint8\[47, 32\]"),
    ],
)
def test_a_transform_that_breaks_the_sample_is_named(transform, words):
    with pytest.raises(UserError, match=words):
        augmented([0], augment=transform)


def test_albumentations_is_seeded_by_the_key_and_moves_the_mask():
    library = pytest.importorskip("albumentations")
    steps = [library.Affine(translate_px=(-8, 8), fill=20, p=1), library.HorizontalFlip()]
    alone, among = (augmented(keys, augment=library.Compose(steps)) for keys in ([5], range(8)))
    assert (alone["image"][0] == among["image"][5]).all()
    assert ((among["image"][..., 0] > 107) == (among["mask"] > 0)).all()
    assert len({mask.tobytes() for mask in among["mask"]}) > 4


def test_albumentations_keeps_declared_targets_and_moves_booleans():
    library = pytest.importorskip("albumentations")
    steps = [library.Rotate(p=1), library.InvertImg(p=1)]
    stage = Stage("s", augment=library.Compose(steps, additional_targets={"other": "image"}))
    image = np.zeros((1, *SIZE, 1), np.uint8)
    batch = {"image": image, "other": image, "valid": image[..., 0] == 0}
    moved = augment(batch, np.arange(1), stage, SIZE)
    assert moved["other"].min() == 255 and moved["valid"].dtype == bool


def test_a_mask_may_not_change_without_its_kinds():
    mask = np.ones((1, *SIZE), np.uint8)
    stage = Stage("s", augment=lambda sample, rng: sample | {"mask": 0 * sample["mask"]})
    with pytest.raises(UserError, match="mask and kind_mask alike"):
        augment(
            {"image": mask[..., None], "mask": mask, "kind_mask": mask}, np.arange(1), stage, SIZE
        )
