import numpy as np
import pytest
import tensorflow as tf
import tf_slim as slim

import towers
from towers import Outputs, Stage

COMPUTED = []


class Frozen(towers.Model):
    def stages(self):
        common = {"batch_size": 4, "train_steps": 20, "augment": "flip,shift", "views": 2}
        return [Stage("head", scopes="head", **common), Stage("both", **common)]

    def tower(self, batch, context):
        is_counted = context.training and context.stage.batch_size == 4  # Not a probe.

        def count(images):
            COMPUTED.extend([1] * len(images) * is_counted)
            return images

        image = tf.numpy_function(count, [batch["image"]], tf.float32)
        image = tf.ensure_shape(image, batch["image"].shape)
        features = context.reusable(slim.conv2d(image, 2, 3, scope="trunk"))
        logits = slim.fully_connected(slim.flatten(features), 2, None, scope="head")
        loss = tf.nn.sparse_softmax_cross_entropy_with_logits(batch["label"], logits)
        return Outputs({"loss": loss}, {"logits": logits})


def train(folder, **settings):
    data = np.random.default_rng(0).integers(0, 256, (6, 12, 12), np.uint8), np.arange(6) % 2
    COMPUTED.clear()
    towers.train(Frozen, data, model_dir=folder, num_gpus=2, val_fraction=0, **settings)
    return len(COMPUTED), tf.train.load_variable(str(folder), "head/weights").tobytes()


@pytest.fixture(scope="module")
def uncached(tmp_path_factory):
    return train(tmp_path_factory.mktemp("run"), stage="head", feature_cache_gb=0)


def test_each_view_is_computed_once_and_the_result_is_the_same(tmp_path, uncached):
    computed, weights = train(tmp_path, stage="head")
    assert (computed, uncached[0]) == (12, 80)
    assert weights == uncached[1]


def test_what_does_not_fit_is_computed_again(tmp_path, uncached):
    computed, weights = train(tmp_path, stage="head", feature_cache_gb=10 * 1152 / 2**30)
    assert 12 < computed < 80
    assert weights == uncached[1]


def test_features_that_the_stage_trains_are_never_cached(tmp_path):
    assert train(tmp_path, stage="both")[0] == 80
