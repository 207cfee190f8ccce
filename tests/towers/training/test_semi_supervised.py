"""Teachers, and samples without a label."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
import tensorflow as tf
import tf_slim as slim

import towers
from tests.own_kit import POINTS, STAGE, Line, line_with, train
from tests.tiny_models import SmallSegDecNet
from towers import UserError, layers

get_variable = tf.compat.v1.get_variable


def with_copy(scopes, trainable=False):
    class Copied(line_with(scopes=scopes)):
        def tower(self, batch, context):
            outputs = super().tower(batch, context)
            copy = get_variable("teacher/count", initializer=0.0, trainable=trainable)
            context.update(copy, copy + 1)
            return outputs

    return Copied


@pytest.mark.parametrize("scopes", ["head", ("head", "teacher"), "!body"])
def test_a_teacher_is_updated_within_the_scopes_and_beyond_them(scopes, tmp_path):
    assert train(tmp_path, with_copy(scopes))["teacher/count"] == STAGE.train_steps


def test_it_can_be_excluded_and_must_not_be_trainable(tmp_path):
    assert train(tmp_path / "a", with_copy("!teacher"))["teacher/count"] == 0
    with pytest.raises(UserError, match="trainable=False"):
        train(tmp_path / "b", with_copy("head", trainable=True))


class Taught(Line):
    def tower(self, batch, context):
        student = super().tower(batch, context)
        with layers.teacher(replace(context, training=False), decay=0.75):
            teacher = super().tower(batch, context).predictions["y"]
        gap = (student.predictions["y"] - teacher) ** 2
        return towers.Outputs({**student.losses, "gap": gap}, student.predictions)


def test_the_teacher_is_the_students_moving_average(tmp_path):
    class Students(towers.Hook):
        def reads(self, step):
            return ["variable/head/weights"]

        def __call__(self, step):
            weights.append(step.tensors["variable/head/weights"])

    weights = [towers.gradients(Taught, POINTS, val_fraction=0).weights["head/weights"]]
    found = train(tmp_path, Taught, hooks=[Students()], num_gpus=2)["teacher/head/weights"]
    wanted = np.mean(weights[:4], 0)
    for each in weights[4:-1]:
        wanted = 0.75 * wanted + 0.25 * each
    np.testing.assert_allclose(found, wanted, rtol=1e-5)


def test_a_stage_that_learns_from_the_teacher_alone_passes_the_check():
    class Distilled(Taught):
        def stages(self):
            return [towers.Stage("first", "squares"), towers.Stage("distil", "gap", needs="first")]

    towers.check(Distilled, POINTS, stage="distil", num_gpus=3)


def parts(count, seed=0):
    rng, labels = np.random.default_rng(seed), np.arange(count) % 2
    masks = np.zeros((count, 96, 32), "uint8")
    masks[:, 40:44, 4:20] = labels[:, None, None]
    return {
        "image": rng.integers(0, 128, masks.shape, "uint8") + 127 * masks,
        "mask": masks,
        "label": labels,
    }


def test_an_unlabelled_sample_is_drawn_only_on_request_and_teaches_segdecnet_nothing():
    data = parts(12)
    data["label"][8:] = -1
    settings = {"stage": "joint", "val_fraction": 0, "augment": (), "batch_size": 12}
    assert towers.gradients(SmallSegDecNet, data, **settings).batch["label"].min() == 0
    step = towers.gradients(SmallSegDecNet, data, balance=False, **settings)
    lacks = step.batch["label"] == -1
    assert sorted(step.batch["index"][lacks]) == [8, 9, 10, 11]
    assert not step.batch["has_mask"][lacks].any() and not step.batch["mask"][lacks].any()
    only = towers.gradients(SmallSegDecNet, data, sampler=lambda s, now: s.labels < 0, **settings)
    assert only.losses["loss"] == 0 and not any(each.any() for each in only.values())


class Scoring(towers.Model):
    task = "defect"

    def tower(self, batch, context):
        mask = slim.conv2d(batch["image"], 1, 8, 8, activation_fn=tf.sigmoid)[..., 0]
        score, label = tf.reduce_max(mask, [1, 2]), tf.cast(batch["label"], mask.dtype)
        loss = towers.Loss((score - label) ** 2, label >= 0)
        return towers.Outputs({"gap": loss}, {"score": score, "mask": mask})


@pytest.mark.parametrize("tile", [None, 64])
def test_a_folder_gives_them_without_the_pictures_that_test(tile, tmp_path):
    (folder := tmp_path / "line/ok").mkdir(parents=True)
    (folder / "notes.csv").write_text("file,label\n0.png,defect\n")
    val, run = parts(4, seed=1), tmp_path / "run"
    for number, image in enumerate([*parts(3, seed=2)["image"], val["image"][0]]):
        cv2.imwrite(str(folder / f"{number}.png"), image)
    sizes = []

    def sampler(source, now):
        sizes.append(
            len({name.partition(" at")[0] for name in np.array(source.names)[source.labels < 0]})
        )
        return [source.labels >= 0, source.labels < 0]

    settings = {"unlabelled_dir": folder.parent, "sampler": sampler, "train_steps": 2, "tile": tile}
    towers.train(Scoring, parts(8), val_data=val, model_dir=run, **settings)
    assert sizes[-1] == 3
    assert towers.evaluate(run, parts(6, seed=2))["samples"] == 3
    (folder / "0.png").unlink()
    with pytest.raises(UserError, match="unlabelled: was"):
        towers.train(Scoring, parts(8), val_data=val, model_dir=run, **settings)
