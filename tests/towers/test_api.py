import numpy as np
import pytest
import tensorflow as tf
import tf_slim as slim

import towers

IMAGES = np.random.default_rng(0).random((8, 4, 4), np.float32)
LABELS = np.arange(8) % 2


class Net(towers.Model):
    columns: int = 2

    def tower(self, batch, context):
        net = slim.dropout(slim.flatten(batch["image"]), is_training=context.training)
        logits = slim.fully_connected(net, self.columns, None)
        loss = tf.nn.sparse_softmax_cross_entropy_with_logits(batch["label"], logits)
        return towers.Outputs({"entropy": loss}, {"logits": logits}, {"samples": 0 * loss + 7})


def test_arrays_hooks_metrics_and_the_warning_on_random_ops(tmp_path, capfd):
    steps = []
    towers.train(Net(), (IMAGES, LABELS), model_dir=tmp_path, train_steps=2, hooks=steps.append)
    assert [step.step for step in steps] == [1, 2]
    assert "draws from tf.random" in capfd.readouterr().err

    figures = towers.evaluate(tmp_path, (IMAGES, LABELS), model=Net, num_gpus=3)
    assert (figures["samples"], figures["model_samples"]) == (8, 7)
    with pytest.raises(towers.UserError, match="training data's is float32"):
        towers.evaluate(tmp_path, ((IMAGES * 255).astype(np.uint8), LABELS), model=Net)


@pytest.mark.parametrize(
    "model, labels, words",
    [(Net(columns=1), LABELS, "context.num_classes"), (Net(), np.eye(2)[LABELS], "one-hot")],
)
def test_labels_that_do_not_fit_are_refused_before_any_step(tmp_path, model, labels, words):
    with pytest.raises(towers.UserError, match=words):
        towers.train(model, (IMAGES, labels), model_dir=tmp_path)
