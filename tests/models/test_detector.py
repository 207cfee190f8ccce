"""SegDecNet with --pretrained and PatchCore, on tiny nets of random weights."""

import csv
import os
import shutil

import cv2
import numpy as np
import pytest

import towers
from tests.engine_kit import assert_close, drawn_weights, run_steps
from tests.models import timm_layouts
from towers import UserError
from towers.engine.feature_store import FeatureStore
from towers.models.segdecnet import SegDecNet
from towers.runs.folder import RunFolder

save_file = pytest.importorskip("safetensors.numpy").save_file


def write_parts(folder, kinds, count=12, seed=0):
    """Portrait among landscape, with a bright or a dark square of 196 px² on each defect."""
    rng = np.random.default_rng(seed)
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


def made_batch(parts):
    mask = np.zeros((3, 72, 20), np.uint8)
    mask[0, 9:30, 3:12] = 1
    return {
        "image": np.random.default_rng(0).integers(0, 256, (3, 72, 20, 3), np.uint8),
        "mask": mask,
        "kind_mask": 2 * mask,
        "kind": np.array([1, -1, 0]),
        "has_mask": np.array([1, 1, 0], np.float32),
        "label": np.array([1, 0, 1]),
        "key": np.arange(3),
        "part_number": np.array(parts),
        "padding": np.uint8([np.indices((72, 20))[0] >= height for height in (72, 40, 9)]),
    }


def test_uneven_towers_take_the_steps_of_one_and_no_head_learns_from_its_fold():
    model = SegDecNet(pretrained="unread", backbones=("resnet-18x2",))
    stage = towers.Stage("joint", scopes=("segment", "decision"), optimizer="sgd")
    start = drawn_weights(model, batch := made_batch([1, 5, 9]), stage, num_kinds=2)
    (one, state), (two, other) = (
        run_steps(model, [batch] * 2, stage, start, towers=n, num_kinds=2) for n in (1, 2)
    )
    assert {name.split("/")[0] for name in one.gradients} == {"segment", "decision"}
    assert_close(two.gradients, one.gradients, 1e-4, nonzero=False)
    assert_close(other, state, 1e-4, nonzero=False)
    for name, gradient in one.gradients.items():
        if "fold" in name:
            assert gradient.any() == ("fold1" not in name), name
        elif name.startswith("segment/resnet"):
            assert [x.any() for x in np.split(gradient, 4, -1)] == [1, 0, 1, 1], name


def striped():
    """A defect that is neither bright nor dark."""
    images = np.random.default_rng(2).normal(120, 4, (3, 48, 80))
    images[:, 14:28, 14:28] += np.resize([25, -25], 14)
    return list(images.astype(np.uint8))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """On two kinds of defect. Its weights' files are gone."""
    folder = tmp_path_factory.mktemp("detector")
    data = write_parts(folder / "parts", {"good": 0, "bright": 90, "dark": -90})
    nets, computed = timm_layouts.joined_files(folder), []
    settings = {"pretrained": nets, "model_dir": folder / "run", "set": {"memory": 300}}
    fast = {"train_steps": 90, "learning_rate": 0.005, "views": 1, "augment": ()}
    towers.train("segdecnet", data, stage="seg", **fast, **settings)
    by_heads = towers.predict(folder / "run", striped(), threshold=0.5)["verdict"]
    list(map(os.remove, nets.split(",")))
    with pytest.MonkeyPatch.context() as patch:
        offer = FeatureStore.offer
        patch.setattr(FeatureStore, "offer", lambda *a: (computed.append(a[1]), offer(*a)))
        result = towers.train("segdecnet", data, stage="dec", train_steps=4, **settings)
    return folder, result, computed, by_heads


@pytest.mark.slow
def test_the_memory_follows_dec_and_the_threshold_rests_on_every_defect(trained):
    folder, result, computed, _ = trained
    assert list(result["stages"]) == ["dec", "remember", "weigh"]
    assert len(set(computed)) == len(computed) > 0
    validation = result["stages"]["weigh"]["validation"]
    assert "12 good and 24 defective" in validation["threshold_source"]
    again = towers.evaluate(folder / "run", split="val")
    assert (again["samples"], again["misses"]) == (36, validation["misses"])
    assert again["loss"] == pytest.approx(validation["loss"], rel=1e-2)


@pytest.mark.slow
def test_it_outlines_known_kinds_and_flags_an_unknown_one(trained, tmp_path):
    run = trained[0] / "run"
    new = write_parts(tmp_path / "new", {"good": 0, "bright": 90, "dark": -90}, 6, seed=1)
    for number, image in enumerate(striped()):
        cv2.imwrite(str(new / f"striped{number}.png"), image)
    assert not trained[3].any(), "The heads alone must not find them."
    towers.predict(run, [new], output_dir=tmp_path / "found")
    with open(tmp_path / "found" / "defects.csv", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    unknown = {row["file"] for row in rows if "striped" in row["file"]}
    known = [row for row in rows if "striped" not in row["file"]]
    assert len(unknown) == 3 and len(known) == len({row["file"] for row in known}) == 12
    assert all(f"{row['kind']}/" in row["file"] for row in known)
    assert [int(row["area"]) for row in known] == pytest.approx([196] * 12, rel=0.3)


@pytest.mark.slow
@pytest.mark.parametrize("format", ["savedmodel", "onnx"])
def test_its_exports_agree_with_it(trained, tmp_path, format):
    # An export is compared with its run before it is published.
    towers.export(trained[0] / "run", tmp_path / "export", format=format)
    assert len(list((tmp_path / "export").glob("[0-9]*"))) == 1


def test_without_defects_it_is_patchcore_and_the_same_on_any_towers(tmp_path):
    good = write_parts(tmp_path / "parts", {"good": 0}, 6)
    settings = {"pretrained": timm_layouts.dinov2_file(tmp_path), "set": {"memory": 200}}
    towers.train("patchcore", good, model_dir=tmp_path / "1", **settings)
    towers.train("segdecnet", good, model_dir=tmp_path / "3", num_gpus=3, **settings)
    (marker, one), (_, three) = (RunFolder(str(tmp_path / n)).checkpoints.load() for n in "13")
    assert set(one) == set(three) and set(one["memory/dinov2/owners"]) == set(range(1, 7))
    np.testing.assert_array_equal(one["memory/dinov2/factors"], three["memory/dinov2/factors"])
    assert "the 6 good validation images" in marker.record.calibration["threshold_source"]
    assert towers.evaluate(tmp_path / "3")["false_alarms"] == 0

    new = write_parts(tmp_path / "new", {"defect": -90, "good": 0}, 6, seed=1)
    figures = towers.evaluate(tmp_path / "3", data_dir=new)
    assert (figures["samples"], figures["misses"], figures["false_alarms"]) == (12, 0, 0)
    assert figures["pixel_auroc"] > 0.9

    towers.train("patchcore", good, model_dir=tmp_path / "1", false_alarm_rate=0.5)
    looser = RunFolder(str(tmp_path / "1")).checkpoints.load()[0].record.calibration
    assert looser["threshold"] < marker.record.calibration["threshold"]


@pytest.mark.slow
def test_grown_data_is_not_validated_by_heads_that_have_learnt_it(trained, tmp_path, capfd):
    grown = shutil.copytree(trained[0] / "parts", tmp_path / "grown")
    os.remove(grown / "good" / "good0.png")
    nets = {"pretrained": timm_layouts.joined_files(tmp_path), "model_dir": tmp_path / "run"}
    towers.train(None, grown, init_from=trained[0] / "run", stage="seg", train_steps=1, **nets)
    assert "learns afresh" in capfd.readouterr().err
    assert RunFolder(str(tmp_path / "run")).checkpoints.load()[1]["segment/dinov2/14/steps"] == 1


def test_with_tiles_whole_pictures_set_the_scale_and_the_threshold(tmp_path):
    images = np.random.default_rng(0).normal(120, 4, (16, 128, 192, 1)).astype(np.uint8)
    settings = {"pretrained": timm_layouts.dinov2_file(tmp_path), "set": {"memory": 200}}
    data = {"image": images[:10], "label": np.zeros(10, int)}
    result = towers.train("patchcore", data, model_dir=tmp_path / "run", tile=(64, 64), **settings)
    validation = result["stages"]["weigh"]["validation"]
    assert "the 10 good validation images" in validation["threshold_source"]
    assert 0.5 < validation["threshold"] < 0.7
    images[-1, 70:84, 100:114] -= 90
    assert towers.predict(tmp_path / "run", images[10:])["verdict"].tolist() == [0] * 5 + [1]
    with pytest.raises(UserError, match="at least two"):
        one = {name: rows[:1] for name, rows in data.items()}
        towers.train("patchcore", one, model_dir=tmp_path / "one", tile=(64, 64), **settings)


def test_data_that_it_cannot_learn_from_is_refused(tmp_path):
    good = write_parts(tmp_path / "parts", {"good": 0}, 4)
    settings = {"pretrained": timm_layouts.dinov2_file(tmp_path), "model_dir": tmp_path / "run"}
    with pytest.raises(UserError, match="this model learns from defects"):
        towers.train("segdecnet", good, set={"memory": 0}, **settings)
    shutil.rmtree(good)
    with pytest.raises(UserError, match="at least two different good pictures"):
        towers.train("segdecnet", write_parts(good, {"good": 0}, 1), **settings)
