"""What went wrong for people who wrote their own models."""

import json
from dataclasses import replace

import numpy as np
import pytest
import tensorflow as tf
import tf_slim as slim

import towers
from tests.engine_kit import Function, get_variable, plan_for
from tests.own_kit import POINTS, STAGE, Line, train
from tests.tiny_models import SmallSegDecNet
from towers import Outputs, Stage, UserError
from towers.cluster import hardware
from towers.config.resolution import given_layers, new_job
from towers.engine.train_graph import TrainGraph
from towers.models.resnet import ResNet18
from towers.models.segdecnet import SegDecNet
from towers.runs.facts import Conventions
from towers.runs.folder import RunFolder
from towers.runs.migrations import migrated_facts
from towers.tasks.scores import fit_threshold, flagged_at

QUICK = {"device": "cpu", "train_steps": 1, "window": "none"}


def variables_of(model, **plan):
    batch = {"image": np.zeros((1, 96, 32, 3), "uint8"), "mask": np.zeros((1, 96, 32), "uint8")}
    batch |= {"label": np.zeros(1, int), "has_mask": np.ones(1, "f"), "key": np.arange(1)}
    return set(TrainGraph(plan_for(model, batch, model.stages()[0], **plan)).model_variables)


def test_a_trunk_gains_no_norms_as_a_backbone_but_plain_layers_keep_theirs():
    class OnResNet(SegDecNet):
        def backbone(self, image, context):
            return slim.conv2d(ResNet18(width=2).trunk(image, context), 2, 1, scope="own")

    norms = {name for name in variables_of(OnResNet()) if "Instance" in name and "segment" in name}
    assert norms == {"segment/own/InstanceNorm/gamma", "segment/own/InstanceNorm/beta"}
    assert "segment/conv1/InstanceNorm/gamma" in variables_of(OnResNet(), outer_norms=True)


def test_the_score_comes_from_what_has_been_trained(tmp_path):
    class Renamed(SmallSegDecNet):
        def stages(self):
            seg, dec, *_ = super().stages()
            return [replace(seg, name="masks", scopes=()), replace(dec, needs="masks")]

    images = np.random.default_rng(0).integers(0, 256, (3, 96, 16), np.uint8)
    for stage, by_mask in (("masks", True), ("dec", False)):
        towers.train(Renamed, model_dir=tmp_path, stage=stage, **QUICK)
        found = towers.predict(tmp_path, images, model=Renamed)
        assert (found["score"] == found["mask"].max(axis=(1, 2))).all() == by_mask


def test_a_stage_goes_stale_only_by_needs_or_shared_variables(tmp_path):
    class Four(Line):
        def stages(self):
            body, head = (replace(STAGE, name=s, scopes=s, train_steps=1) for s in ("body", "head"))
            whole = replace(body, name="whole", scopes=())
            return [body, head, whole, replace(head, name="after", needs="whole")]

    train(tmp_path, Four)
    train(tmp_path, Four, stage="body", train_steps=2)
    records = RunFolder(str(tmp_path)).checkpoints.load()[0].stages
    assert {name for name, record in records.items() if record.stale} == {"whole", "after"}


def test_a_target_keeps_its_digits_under_bfloat16(tmp_path, monkeypatch):
    class Year(Line):
        casts: bool = True

        def tower(self, batch, context):
            guess = batch["features"] * get_variable("w", [], initializer=tf.zeros_initializer())
            guess = tf.cast(guess, tf.float32) if self.casts else guess
            return Outputs({"gap": tf.abs(guess - batch["label"])})

    monkeypatch.setattr(hardware.cpu, "has_bfloat16", lambda: True)
    steps, data = [], (np.ones(5, "f"), np.full(5, 2019.0))
    train(tmp_path / "a", Year, data, precision="bfloat16", train_steps=1, hooks=steps.append)
    assert steps[0].losses["gap"] == 2019
    with pytest.raises(towers.UserError, match=r"Cast it to context\.dtype"):
        train(tmp_path / "b", Year(casts=False), data, precision="bfloat16", train_steps=1)


def test_a_depth_map_is_resized_and_cropped_with_its_image(tmp_path):
    class Depth(Line):
        def tower(self, batch, context):
            gap = tf.abs(batch["image"][..., 0] - batch["depth"])
            return Outputs({"gap": gap + get_variable("idle", initializer=0.0) ** 2})

    steps, depth = [], np.random.default_rng(0).random((5, 20, 16), np.float32)
    settings = {"image_size": "12x12", "augment": "flip,crop", "window": "8x8", "train_steps": 3}
    train(tmp_path, Depth, {"image": depth, "depth": depth}, hooks=steps.append, **settings)
    assert len(steps) == 3 and max(step.losses["gap"] for step in steps) < 1e-6


def test_a_run_of_version_1_leaves_other_arrays_where_they_were(tmp_path):
    depth = np.random.default_rng(0).random((1, 6, 6), np.float32)
    given = given_layers(Line, None, {"model_dir": tmp_path, "augment": "flip,crop"})
    job, dataset = new_job(Line, given, {"image": depth, "depth": depth})
    moving = migrated_facts({}, 1, lambda: 1, tuple)["conventions"]["moving"]
    job = replace(job, facts=replace(job.facts, conventions=Conventions(moving=moving)))
    batch = job.batches(dataset.train, job.plan(job.stages["train"], True))(0)
    assert (batch["depth"] == depth).all() and (batch["image"][..., 0] != depth).any()


def test_a_task_may_return_numpy_values(tmp_path):
    class InNumPy(towers.Task):
        key_metric = "worst"

        def calibrate(self, records, target_recall):
            return {"cut": np.float32(0.5), "cuts": np.arange(2)}

        def summarize(self, records, calibration, class_names):
            return {"worst": np.float32(records["loss"].max()), "fine": np.True_}

    model = type("Line", (Line,), {"task": InNumPy()})
    train(tmp_path, model, val_fraction=0.2)
    record = RunFolder(str(tmp_path)).checkpoints.load()[0].record
    assert record.calibration == {"cut": 0.5, "cuts": [0, 1]} and record.best_value > 0
    assert json.loads(json.dumps(towers.evaluate(tmp_path, POINTS, model=model)))["fine"] is True


def test_full_recall_flags_every_defect_among_negative_scores():
    labels, scores = np.array([1, 1, 0, 1]), np.array([-9.0, -7, -6, -1])
    assert flagged_at(scores, fit_threshold(labels, scores, 1.0))[labels == 1].all()


def test_text_is_an_input(tmp_path):
    class Words(Line):
        def tower(self, batch, context):
            length = tf.cast(tf.strings.length(batch["text"], unit="UTF8_CHAR"), tf.float32)
            guess = length * get_variable("w", initializer=1.0)
            return Outputs({"gap": (guess - batch["y"]) ** 2}, {"guess": guess})

    texts = np.array(["a", "Größe", "", "裂纹", "scratch"] * 2, object)
    data = {"text": texts, "y": np.float32([1, 5, 0, 2, 7] * 2)}
    train(tmp_path / "run", Words, data, num_gpus=2, val_fraction=0.2)
    guess = towers.predict(tmp_path / "run", ["a longer text", "é"], model=Words)["guess"]
    assert guess.tolist() == [13, 1]
    assert towers.export(tmp_path / "run", tmp_path / "export", model=Words)["version"] == 1


@pytest.mark.parametrize(
    ("noise", "is_random"),
    [
        (lambda x: tf.random.truncated_normal(x.shape), True),
        (lambda x: tf.random.shuffle(x), True),
        (lambda x: tf.cond(x[0, 0] > 0, lambda: tf.random.normal(x.shape), lambda: x), True),
        (lambda x: tf.truncatemod(x, 2.0), False),
    ],
)
def test_random_features_are_named_and_never_cached(noise, is_random):
    def tower(batch, context):
        features = context.reusable(noise(batch["x"]))
        return Outputs({"size": slim.fully_connected(features, 1)[:, 0]})

    batch = {"x": POINTS["x"], "key": np.arange(23)}
    graph = TrainGraph(plan_for(Function(tower), batch, Stage("s", views=1)))
    assert (bool(graph.random_ops()), graph.reusable_bytes()) == (is_random, 12 * (not is_random))


def test_init_from_brings_its_model_and_options_unless_others_are_given(tmp_path):
    first = {"model_dir": tmp_path / "first", "stage": "body", **QUICK}
    towers.train("tests.tiny_models:BatchNormNet", set={"width": 3, "depth": 2}, **first)
    second = first | {"model_dir": tmp_path / "second", "init_from": tmp_path / "first"}
    towers.train(set={"depth": 1}, **second)
    assert RunFolder(str(tmp_path / "second")).settings().options == {
        "size": 8,
        "width": 3,
        "depth": 1,
    }


class TwoKinds(SmallSegDecNet):
    defect_kinds: int = 2
    outlines: bool = False

    def mask_loss(self, logits, target, context):
        return tf.reduce_sum(target * [1.0, 100.0] + 0 * logits, [1, 2, 3])

    def decision_loss(self, logits, label, context):
        return 0 * logits[:, 0] + 7


def marked(*kinds):
    masks = np.zeros((2, 96, 16), np.uint8)
    for row, kind in enumerate(kinds):
        masks[1, 16 * row + 3, 3] = kind
    return {"image": masks, "mask": masks, "label": np.arange(2)}


def test_each_kind_has_its_target_and_each_loss_can_be_replaced(tmp_path):
    steps, settings = [], QUICK | {"augment": "none", "mask_dilation": 0, "batch_size": 2}
    train(tmp_path, TwoKinds, marked(1, 1, 2), hooks=steps.append, **settings)
    assert [step.losses["loss"] for step in steps] == [102 / 2, 7]
    found = towers.predict(tmp_path, marked(1)["image"], model=TwoKinds)
    assert (found["kind_masks"].max(axis=-1) == found["mask"]).all()
    assert found["kind_masks"].shape == (2, 12, 2, 2)


@pytest.mark.parametrize(("kind", "words"), [(1, "no mask has a value above 1"), (3, "1 to 2")])
def test_masks_must_suit_the_kinds(kind, words, tmp_path):
    with pytest.raises(UserError, match=words):
        train(tmp_path, TwoKinds, marked(kind), **QUICK)


@pytest.mark.slow
def test_the_papers_recipe_starts(tmp_path, request):
    steps, recipe = [], request.config.rootpath / "recipes/kolektor_paper.toml"
    train(tmp_path, None, marked(1), config=recipe, hooks=lambda step: not steps.append(step))
    assert (steps[0].last_step, steps[0].learning_rate, steps[0].skipped) == (6600, 0.1, False)
