"""SegDecNet with --pretrained and PatchCore, on a tiny ResNet of random weights."""

import csv

import cv2
import numpy as np
import pytest
import tensorflow as tf

import towers
from tests.engine_kit import assert_close, run_steps
from tests.models import timm_layouts
from towers import UserError
from towers.data.geometry.resizing import mirror_to
from towers.models.backbones.frozen_resnet import frozen_features, frozen_weights
from towers.models.patchcore import coreset
from towers.models.segdecnet import SegDecNet
from towers.models.segdecnet.on_resnet import clearing
from towers.runs.folder import RunFolder

save_file = pytest.importorskip("safetensors.numpy").save_file


def write_parts(folder, kinds, count=12):
    """Portrait among landscape, with a bright or a dark square of 196 px² on each defect."""
    rng = np.random.default_rng(0)
    for kind, depth in kinds.items():
        for number in range(count):
            image = rng.normal(120, 4, (80, 48) if number % 2 else (48, 80))
            mask, (y, x) = np.zeros(image.shape, np.uint8), rng.integers(6, 28, 2)
            mask[y : y + 14, x : x + 14] = 255
            files = {f"{kind}/{kind}{number}.png": (image + depth * (mask > 0)).astype(np.uint8)}
            for name, pixels in (
                files | {f"masks/{kind}{number}.png": mask} if depth else files
            ).items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                cv2.imwrite(str(folder / name), pixels)
    return folder


@pytest.mark.parametrize(
    "depths, bottleneck, layout",
    [((2, 2, 2, 2), False, "18x4"), ((3, 4, 6, 3), False, "34x4"), ((3, 4, 6, 3), True, "50x4")],
)
def test_the_weights_tell_which_resnet_it_is(depths, bottleneck, layout, tmp_path):
    path = timm_layouts.resnet_file(tmp_path, depths, bottleneck=bottleneck)
    assert SegDecNet(pretrained=path).options["resnet"] == layout


def test_other_weights_are_refused_unless_a_subclass_loads_them_itself(tmp_path):
    class Own(SegDecNet):
        def backbone(self, image, context):
            return image

    class LoadsItsOwn(Own):
        pretrained: str = "its own business"
        resnet: str | None = ""

    save_file(timm_layouts.vgg16(width=1), tmp_path / "vgg.safetensors")
    with pytest.raises(UserError, match="does not hold a ResNet"):
        SegDecNet(pretrained=str(tmp_path / "vgg.safetensors"))
    assert LoadsItsOwn().stages() == SegDecNet().stages()


def test_uneven_towers_take_the_steps_of_one_and_leave_the_resnet_alone():
    rng, model = np.random.default_rng(0), SegDecNet(pretrained="unread", resnet="18x2")
    mask = np.zeros((3, 72, 20), np.uint8)
    mask[0, 9:30, 3:12] = 1
    batch = {
        "image": rng.integers(0, 256, (3, 72, 20, 3), np.uint8),
        "mask": mask,
        "kind_mask": 2 * mask,
        "kind": np.array([1, -1, 0]),
        "has_mask": np.array([1, 1, 0], np.float32),
        "label": np.array([1, 0, 1]),
        "key": np.arange(3),
        "padding": np.uint8([np.indices((72, 20))[0] >= height for height in (72, 40, 9)]),
    }
    stage = towers.Stage("seg", "seg", "segment", optimizer="sgd")
    (one, state), (two, other) = (
        run_steps(model, [batch] * 2, stage, towers=n, num_kinds=2) for n in (1, 2)
    )
    assert {name.split("/")[0] for name in one.gradients} == {"segment"}
    assert_close(two.gradients, one.gradients, 1e-4)
    assert_close(other, state, 1e-4, nonzero=False)


def test_a_padded_image_has_the_features_that_it_has_alone(tmp_path):
    weights = frozen_weights("18x4", timm_layouts.resnet_file(tmp_path))
    image = np.random.default_rng(0).random((37, 21, 3), np.float32)

    class Features(towers.Model):
        task = towers.Task()

        def initial_weights(self):
            return weights

        def tower(self, batch, context):
            padded = tf.constant(mirror_to(image, (72, 64))[None])
            padding = np.pad(np.zeros((1, 37, 21)), [(0, 0), (0, 35), (0, 43)], constant_values=1)
            within = frozen_features("18x4", padded, context, clearing(padding))[-1][:, :3, :2]
            alone = frozen_features("18x4", tf.constant(image[None]), context)[-1]
            found = {"within": within, "alone": alone}
            found = {n: tf.repeat(v, batch["x"].shape[0], 0) for n, v in found.items()}
            return towers.Outputs({"x": batch["x"] * tf.compat.v1.get_variable("w", [])}, found)

    data = {"x": np.ones(1, np.float32)}
    towers.train(Features, data, model_dir=tmp_path / "run", train_steps=1, val_fraction=0)
    found = towers.predict(tmp_path / "run", data, model=Features)
    assert found["alone"].std() > 0
    np.testing.assert_allclose(found["within"], found["alone"], rtol=1e-4, atol=1e-5)


def test_it_learns_kinds_and_outlines_on_mixed_shapes_and_then_needs_no_weights(tmp_path):
    data = write_parts(tmp_path / "parts", {"good": 0, "bright": 90, "dark": -90})
    run, path = tmp_path / "run", timm_layouts.resnet_file(tmp_path)
    settings = {"stage": "seg", "train_steps": 90, "learning_rate": 0.005, "views": 2}
    towers.train("segdecnet", data, model_dir=run, pretrained=path, val_fraction=0, **settings)
    (tmp_path / "net.safetensors").unlink()
    assert RunFolder(str(run)).settings().run["scale"] == 1
    towers.predict(run, [data], output_dir=tmp_path / "found")
    with open(tmp_path / "found" / "defects.csv", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert len({row["file"] for row in rows}) == len(rows) == 24
    assert all(f"{row['kind']}/" in row["file"] for row in rows)
    assert [int(row["area"]) for row in rows] == pytest.approx([196] * 24, rel=0.3)


def test_patchcore_learns_from_good_parts_the_same_on_any_towers(tmp_path):
    good = write_parts(tmp_path / "parts", {"good": 0}, 14)
    settings = {
        "pretrained": timm_layouts.resnet_file(tmp_path),
        "set": {"memory": 200},
        "val_fraction": 0.3,
    }
    for count in (1, 3):
        towers.train("patchcore", good, model_dir=tmp_path / f"{count}", num_gpus=count, **settings)
    (marker, one), (_, three) = (RunFolder(str(tmp_path / n)).checkpoints.load() for n in "13")
    np.testing.assert_array_equal(one["memory/patches"], three["memory/patches"])

    new = write_parts(tmp_path / "new", {"defect": -90, "good": 0}, 6)
    figures = towers.evaluate(tmp_path / "3", data_dir=new, split="all")
    assert (figures["misses"], figures["false_alarms"]) == (0, 0)
    assert (
        figures["pixel_auroc"] > 0.7
    )  # Each cell of a random net feels most of so small an image.
    assert "0.02" in figures["threshold_source"]

    towers.train("patchcore", good, model_dir=tmp_path / "1", false_alarm_rate=0.5)
    looser = RunFolder(str(tmp_path / "1")).checkpoints.load()[0].record.calibration
    assert looser["threshold"] < marker.record.calibration["threshold"]


def test_the_memory_keeps_rare_patches_and_bears_identical_images():
    patches = np.random.default_rng(0).normal(0, 0.01, (5, 100, 8)).astype(np.float32)
    patches[[0, 2, 4], 7, :3] += np.eye(3)
    memory, _ = coreset.remember(patches, 4)
    assert (memory[:, :3].max(axis=0) > 0.9).all()
    memory, usual = coreset.remember(np.ones((1, 2, 8), np.float32), 4)
    assert memory.shape == (4, 8) and usual > 0
