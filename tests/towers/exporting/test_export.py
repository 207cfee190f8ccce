import dataclasses
import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import tf_slim as slim

from tests.serving_kit import drawn_run
from tests.tiny_models import BatchNormNet
from towers import KerasModel, Model, Outputs, Task, TrainingError, UserError, train
from towers.cli.main import main
from towers.engine.variables import AVERAGE
from towers.exporting import probes, versions
from towers.exporting.export import export_run
from towers.exporting.saved_model import LoadedModel

FEATURES = {"features": np.arange(30, dtype="float32").reshape(10, 3), "target": np.ones(10)}
MANIFEST = versions.Manifest(
    **dict.fromkeys(("model", "run", "stage", "checksum"), "x"),
    **{"step": 1, "outputs": ["score"], "labels": [], "palette": [], "calibration": {}},
    preprocessing=None,
)


class Line(Model):
    task = Task()

    def predict(self, x):
        return x

    def tower(self, batch, context):
        with tf.device("/cpu:0"):
            value = self.predict(slim.fully_connected(batch["features"], 2, None, scope="line"))
        loss = tf.reduce_sum(value, 1) - batch["target"]
        return Outputs(losses={"gap": loss**2}, predictions={"value": value})


class FixedBatch(Line):
    def predict(self, x):
        return tf.stack([2 * row for row in tf.unstack(x)])


class MixesSamples(FixedBatch):
    def predict(self, x):
        return super().predict(x - tf.reduce_mean(x, 0))


class CallsPython(Line):
    def predict(self, x):
        return tf.ensure_shape(tf.numpy_function(np.abs, [x], tf.float32), x.shape)


def export(model, folder, **options):
    run = drawn_run(folder / "run", model, FEATURES)
    return export_run(run, str(folder / "export"), model=model, **options)


def line_of(folder, x):
    weights = tf.train.load_checkpoint(str(folder / "run")).get_tensor
    return x @ weights("line/weights") + weights("line/biases")


def test_training_exports_its_averaged_weights_without_devices_or_collectives(tmp_path, capfd):
    flags = "--model tests.tiny_models:Unvalidated --train_steps 2 --num_gpus 2"
    paths = [f"--model_dir={tmp_path}/run", f"--export_dir={tmp_path}/export"]
    assert (
        main(["train", *flags.split(), "--val_fraction=0", "--device=cpu", "--json", *paths]) == 0
    )
    report = json.loads(capfd.readouterr().out)["export"]
    assert (report["version"], report["stage"], report["step"]) == (1, "head", 2)
    assert report["outputs"] == ["classes", "labels", "probabilities"]
    assert versions.Manifest.read(tmp_path / "export/1").labels == ["red", "green", "blue"]

    content = (tmp_path / "export/1/saved_model.pb").read_bytes()
    assert b"Conv2D" in content
    assert not any(word in content for word in (b"Collective", b"PyFunc", b"CPU:1", b"GPU:"))
    stored, exported = (
        tf.train.load_checkpoint(str(tmp_path / path))
        for path in ("run", "export/1/variables/variables")
    )
    (name,) = [name for name in exported.get_variable_to_shape_map() if "head.Sweights" in name]
    np.testing.assert_array_equal(
        exported.get_tensor(name), stored.get_tensor(AVERAGE + "head/weights")
    )


def test_a_model_without_images_takes_only_the_tensors_that_it_needs(tmp_path):
    report = export(Line, tmp_path)
    model, x = LoadedModel(Path(report["path"])), FEATURES["features"]
    assert list(model.signatures["serving_default"].inputs) == ["features"]
    found = model.run("serving_default", {"features": x})["value"]
    np.testing.assert_allclose(found, line_of(tmp_path, x), atol=1e-4)
    assert report["notes"] == []


def test_a_model_that_needs_a_fixed_batch_still_takes_any(tmp_path):
    report, x = export(FixedBatch, tmp_path), FEATURES["features"]
    found = LoadedModel(Path(report["path"])).run("tensor", {"features": x})["value"]
    np.testing.assert_allclose(found, 2 * line_of(tmp_path, x), atol=1e-4)
    assert "one sample at a time" in report["notes"][0]


@pytest.mark.parametrize(
    ("model", "error", "words"),
    [(MixesSamples, TrainingError, "away from the checkpoint"), (CallsPython, UserError, "Python")],
)
def test_an_export_that_would_not_match_leaves_nothing(tmp_path, model, error, words):
    with pytest.raises(error, match=words):
        export(model, tmp_path)
    assert list((tmp_path / "export").iterdir()) == []


def test_a_task_that_prepares_images_its_own_way_gets_no_file_signature():
    class Inverting(Task):
        def prepare(self, sample, size):
            return {"image": 255 - super().prepare(sample, size)["image"]}

    sample = {"image": np.arange(192, dtype=np.uint8).reshape(8, 8, 3)}
    assert probes.prepares_as_usual(Task(), sample, (8, 8))
    assert not probes.prepares_as_usual(Inverting(), sample, (8, 8))


@pytest.mark.parametrize("found", [[0.502], [np.nan], [0.5, 0.5]])
def test_the_check_refuses_other_numbers(found):
    with pytest.raises(TrainingError, match="'score'"):
        probes.check_agreement({"score": np.array([0.5])}, {"score": np.array(found)})


def test_the_check_bears_one_region_that_rounds_otherwise_but_not_all():
    areas = np.array([[8, 0], [12, 4], [6, 0]])
    assert (
        probes.check_agreement({"region_area": areas}, {"region_area": areas + 4 * (areas == 8)})
        == 0
    )
    with pytest.raises(TrainingError, match="'region_area'"):
        probes.check_agreement({"region_area": areas}, {"region_area": 2 * areas})


def test_concurrent_exports_each_get_a_version_of_their_own(tmp_path):
    (tmp_path / "9").mkdir()

    def write(number):
        with versions.draft_in(tmp_path) as draft:
            (draft / "mark").write_text(str(number))
            MANIFEST.write(draft)
            assert draft not in versions.versions_in(tmp_path).values()
            return versions.publish(draft)

    with ThreadPoolExecutor(8) as pool:
        paths = list(pool.map(write, range(24)))
    assert [(path / "mark").read_text() for path in paths] == list(map(str, range(24)))
    assert list(versions.versions_in(tmp_path)) == list(range(9, 34))
    assert not list(tmp_path.glob(".draft*"))


def test_the_draft_of_a_killed_export_goes_and_that_of_a_running_one_stays(tmp_path):
    killed, mine = tmp_path / f".draft-{'0' * 32}", tmp_path / ".draft-of-my-own"
    for folder in (killed / "variables", mine):
        folder.mkdir(parents=True)
    Path(f"{killed}.lock").touch()
    with versions.draft_in(tmp_path) as running:
        versions.check_folder(str(tmp_path), "savedmodel")
        assert running.exists()
    assert list(tmp_path.iterdir()) == [mine]


def test_a_version_may_add_outputs_but_not_to_a_lone_one(tmp_path):
    def with_outputs(*names):
        return dataclasses.replace(MANIFEST, outputs=list(names))

    (tmp_path / "1").mkdir()
    with_outputs("score", "mask").write(tmp_path / "1")
    (note,) = versions.check_successor(tmp_path, with_outputs("score", "mask", "region_x"))
    assert "lacks the outputs region_x" in note
    for before, after in [(("score", "mask"), ("score", "x")), (("score",), ("score", "mask"))]:
        with_outputs(*before).write(tmp_path / "1")
        with pytest.raises(UserError, match="clients expect"):
            versions.check_successor(tmp_path, with_outputs(*after))


def test_training_exports_only_when_it_is_complete_and_only_once(tmp_path, capfd):
    def train_stage(stage):
        flags = f"--model tests.tiny_models:Unvalidated --stage {stage} --train_steps 1"
        flags += " --val_fraction 0"
        paths = [f"--model_dir={tmp_path}/run", f"--export_dir={tmp_path}/export"]
        assert main(["train", *flags.split(), "--device=cpu", *paths]) == 0
        return list(versions.versions_in(tmp_path / "export"))

    assert train_stage("body") == []
    assert "Not exported, since the stage head remains" in capfd.readouterr().out
    assert train_stage("head") == [1]
    shutil.rmtree(tmp_path / "export/1")  # A roll-back.
    assert train_stage("head") == []
    assert export_run(f"{tmp_path}/run", f"{tmp_path}/export")["version"] == 2


def test_weights_that_were_published_without_a_guard_are_published_again(tmp_path):
    (tmp_path / "1").mkdir()
    MANIFEST.write(tmp_path / "1")
    assert versions.was_published(tmp_path, MANIFEST)
    guarded = dataclasses.replace(MANIFEST, unusable_causes=["", "dark"])
    assert not versions.was_published(tmp_path, guarded)


def test_a_model_with_other_outputs_cannot_follow_in_the_same_folder(tmp_path):
    (tmp_path / "export/1").mkdir(parents=True)
    MANIFEST.write(tmp_path / "export/1")
    with pytest.raises(UserError, match=r"expect the outputs \['score'\]"):
        export(Line, tmp_path)
    assert list(versions.versions_in(tmp_path / "export")) == [1]


def test_folders_that_cannot_take_the_version_are_refused(tmp_path):
    (tmp_path / "1").mkdir()
    (tmp_path / "1/model.onnx").touch()
    for folder, words in [(tmp_path, "holds onnx"), (tmp_path / "1/model.onnx", "Cannot write")]:
        with pytest.raises(UserError, match=words):
            versions.check_folder(str(folder), "savedmodel")


def test_only_train_has_the_flag(capfd):
    assert main(["crossval", "--export_dir", "x"]) == 2
    assert "Unknown flag" in capfd.readouterr().err


def test_a_missing_extra_names_its_install_command(monkeypatch, capfd, tmp_path):
    monkeypatch.delitem(sys.modules, "towers.exporting.onnx_model", raising=False)
    monkeypatch.setitem(sys.modules, "onnx", None)
    assert main(["export", f"--export_dir={tmp_path}", "--format=onnx"]) == 2
    assert 'pip install ".[onnx]"' in capfd.readouterr().err


@pytest.mark.slow
def test_onnx_of_a_fixed_batch_and_of_labels_in_any_script(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    pytest.importorskip("tf2onnx")

    class Named(BatchNormNet):
        def read_data(self, data_dir):
            return dataclasses.replace(super().read_data(None), class_names=("é", "裂纹", "c"))

    report, x = export(FixedBatch, tmp_path, format="onnx"), FEATURES["features"][:1]
    (found,) = onnxruntime.InferenceSession(f"{report['path']}/model.onnx").run(
        None, {"features": x}
    )
    np.testing.assert_allclose(found, 2 * line_of(tmp_path, x), atol=1e-4)

    run = drawn_run(tmp_path / "named", Named)
    report = export_run(run, str(tmp_path / "labelled"), model=Named, format="onnx")
    session = onnxruntime.InferenceSession(f"{report['path']}/model.onnx")
    assert json.loads(session.get_modelmeta().custom_metadata_map["labels"]) == ["é", "裂纹", "c"]
    assert session.get_inputs()[0].shape == ["batch", "height", "width", "channels"]


@pytest.mark.slow
def test_a_keras_model(tmp_path):
    import keras

    layers = [keras.layers.Conv2D(2, 3), keras.layers.BatchNormalization()]
    layers += [keras.layers.Dropout(0.5), keras.layers.Flatten(), keras.layers.Dense(3)]
    net = keras.Sequential([keras.Input((6, 6, 1)), *layers])
    images = np.random.default_rng(0).integers(0, 256, (12, 6, 6, 1), "uint8")
    model, run = KerasModel(net), str(tmp_path / "run")
    train(model, (images, np.arange(12) % 3), model_dir=run, train_steps=2, device="cpu")
    report = export_run(run, str(tmp_path / "export"), model=model, force=True)
    found = LoadedModel(Path(report["path"])).run("tensor", {"image": images})["probabilities"]
    np.testing.assert_allclose(found, tf.nn.softmax(net(images / 255)), atol=1e-5)
