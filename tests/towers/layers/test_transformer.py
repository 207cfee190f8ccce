import numpy as np
import tensorflow as tf

import towers
from towers import layers

TOKENS = np.random.default_rng(0).normal(size=(40, 5, 6)).astype("f")


class Block(towers.Model):
    task = towers.Task()

    def tower(self, batch, context):
        normed = layers.layer_norm(batch["x"], scope="norm")
        mixed = layers.attention(normed, heads=2, scope="mix")
        kept = layers.stochastic_depth(mixed, context, 0.25)
        found = {"normed": normed, "mixed": mixed, "kept": kept}
        return towers.Outputs({"size": tf.reduce_sum(tf.sin(kept), [1, 2])}, found)


def test_the_layers_follow_their_formulas():
    settings = {"val_fraction": 0, "device": "cpu"}
    step = towers.gradients(Block, {"x": TOKENS}, **settings)
    found = towers.debug(Block, {"x": TOKENS}, **settings).predictions
    x = step.batch["x"]
    x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-6)
    np.testing.assert_allclose(found["normed"], x, atol=1e-5)

    q, k, v = (
        (x @ step.weights[f"mix/{n}/weights"]).reshape(-1, 5, 2, 3)
        for n in ("query", "key", "value")
    )
    shares = np.exp(np.einsum("bihc,bjhc->bhij", q, k) / 3**0.5)
    mixed = np.einsum("bhij,bjhc->bihc", shares / shares.sum(-1, keepdims=True), v)
    mixed = mixed.reshape(x.shape) @ step.weights["mix/out/weights"]
    np.testing.assert_allclose(found["mixed"], mixed, atol=1e-5)

    is_kept = found["kept"].numpy().any(axis=(1, 2))
    assert 16 < is_kept.sum() < 32
    np.testing.assert_allclose(found["kept"][is_kept], mixed[is_kept] / 0.75, atol=1e-5)


def test_they_keep_the_promise():
    towers.check(Block, {"x": TOKENS}, num_gpus=3, device="cpu")
