"""One backbone object, frozen or not by a stage's scopes."""

from dataclasses import replace

import numpy as np
import pytest
import tensorflow as tf
import tf_slim as slim

import towers
from tests.models import timm_layouts
from tests.own_kit import train
from towers.models.backbones import Backbone
from towers.models.segdecnet import SegDecNet

IMAGES = np.random.default_rng(0).integers(0, 256, (6, 32, 32, 3), np.uint8), np.arange(6) % 2
FEW = {"batch_size": 3, "train_steps": 2, "learning_rate": 0.05}


class Probe(towers.Model):
    pretrained: str

    def initial_weights(self):
        return Backbone(self.pretrained).weights()

    def stages(self):
        scopes = {"frozen": "head", "tuned": "!resnet/conv1", "again": "head"}
        rates = {"frozen": {}, "tuned": {}, "again": {"learning_rate": 1e-9}}
        return [
            towers.Stage(name, scopes=each, **FEW | rates[name]) for name, each in scopes.items()
        ]

    def tower(self, batch, context):
        maps = Backbone(self.pretrained).features(batch, context)
        net = tf.concat([tf.reduce_mean(each.values, [1, 2]) for each in maps.values()], 1)
        logits = slim.fully_connected(net, 2, None, scope="head")
        loss = tf.nn.sparse_softmax_cross_entropy_with_logits(batch["label"], logits)
        return towers.Outputs({"entropy": loss}, {"logits": logits})


def test_a_stage_after_fine_tuning_sees_the_new_features(tmp_path):
    model = Probe(pretrained=timm_layouts.resnet_file(tmp_path))
    start, steps = model.initial_weights(), []
    together = train(tmp_path / "run", model, IMAGES, hooks=[steps.append])
    found = towers.debug(model, IMAGES, model_dir=tmp_path / "run", stage="again", step=2)
    # The last step's loss, from features that no store has had a part in.
    assert steps[-1].losses["loss"] == pytest.approx(np.mean(found.losses["entropy"]), 2e-3)
    moved = {name for name, value in start.items() if (together[name] != value.astype("f")).any()}
    assert "resnet/layer1/0/conv1/weights" in moved
    assert not [name for name in moved if "moving" in name or name.startswith("resnet/conv1")]


@pytest.mark.slow
def test_a_transformer_passes_the_check_when_it_is_tuned(tmp_path):
    class Whole(Probe):
        stages = towers.Model.stages

    model = Whole(pretrained=timm_layouts.dinov2_file(tmp_path))
    assert towers.check(model, IMAGES, val_fraction=0, num_gpus=1).slopes[0].errors


def test_a_backbone_without_its_weights_is_refused(tmp_path):
    class Forgetful(Probe):
        initial_weights = towers.Model.initial_weights

    with pytest.raises(towers.UserError, match=r"resnet/.* have no weights"):
        towers.gradients(Forgetful(pretrained=timm_layouts.resnet_file(tmp_path)), IMAGES)


@pytest.mark.parametrize("options", [{}, {"resnet": "18x4"}])
def test_segdecnet_fine_tunes_a_resnet_among_its_scopes_and_then_holds_no_part_out(
    options, tmp_path
):
    class Tuned(SegDecNet):
        def stages(self):
            seg, *others = super().stages()
            return [replace(seg, scopes=("segment", "resnet")), *others]

    model = Tuned(pretrained=timm_layouts.resnet_file(tmp_path), **options)
    found = towers.gradients(model, image_size=64, batch_size=2)
    assert np.abs(found["resnet/conv1/weights"]).max() > 0 and not model.holds_out
