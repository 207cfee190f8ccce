"""Run as a script, with oneDNN listing each kernel that it uses. TensorFlow is imported first."""

import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
import tf_slim as slim
from PIL import Image

import towers
from towers.convolution.routes import routed_convolutions
from towers.exporting.export import export_run
from towers.exporting.saved_model import TENSOR, LoadedModel


class Plain(towers.Model):
    def tower(self, batch, context):
        net = slim.conv2d(batch["image"], 8, 3)
        net = tf.map_fn(
            lambda image: tf.nn.conv2d(image[None], tf.ones([3, 3, 8, 8]), 2, "SAME")[0], net
        )
        net = slim.conv2d(slim.conv2d(net, 8, 3, stride=4), 8, 5)
        net = tf.nn.conv2d(net, tf.ones([1, 1, 4, 8]), 1, "SAME") / 9  # Two groups.
        logits = slim.fully_connected(tf.reduce_mean(net, [1, 2]), 2, None)
        loss = tf.nn.sparse_softmax_cross_entropy_with_logits(batch["label"], logits)
        return towers.Outputs({"entropy": loss}, {"logits": logits})


def run_random_layers(count):
    random = np.random.default_rng(0)

    def pick(*values):
        return values[random.integers(len(values))]

    with tf.Graph().as_default(), tf.compat.v1.Session() as session, routed_convolutions():
        results, feeds = [], {}
        for _ in range(count):
            kind = pick("plain", "plain", "plain", "grouped", "depthwise", "volume", "transposed")
            axes, channels, filters = 2 + (kind == "volume"), pick(1, 3, 8, 20), pick(1, 2, 16, 24)
            size = [pick(1, 2, 5, 9, 18) for _ in range(axes - 1)] + [pick(3, 5, 9, 18)]
            taps = [pick(1, 2, 3, 3, 5, 7, 11, 14) if axes == 2 else pick(1, 3) for _ in size]
            stride, dilation = pick((1, 1), (1, 1), (2, 1), (4, 1), (1, 2 if max(taps) < 4 else 1))
            fits = all(side > (k - 1) * dilation for side, k in zip(size, taps, strict=True))
            padding, groups = pick("SAME", "VALID") if fits else "SAME", 1 + (kind == "grouped")
            shapes = [pick(1, 1, 2), *size, channels * groups], [*taps, channels, filters * groups]
            x, kernel = (tf.compat.v1.placeholder(tf.float32, shape) for shape in shapes)
            feeds |= {tensor: np.ones(tensor.shape) for tensor in (x, kernel)}
            if kind == "depthwise":
                y = tf.nn.depthwise_conv2d(x, kernel, [1, stride, stride, 1], padding)
            elif kind == "volume":
                y = tf.nn.conv3d(x, kernel, [1, *[stride] * 3, 1], padding)
            elif kind == "transposed":
                grown = [x.shape[0], *(side * stride for side in size), filters]
                y = tf.nn.conv2d_transpose(x, tf.transpose(kernel, [0, 1, 3, 2]), grown, stride)
            else:
                y = tf.nn.conv2d(x, kernel, stride, padding, dilations=dilation)
            results += tf.gradients(y * y, [x, kernel])
        session.run(results, feeds)


def run_commands(folder):
    images = np.random.default_rng(0).integers(0, 256, (8, 16, 16, 3), np.uint8)
    data, hardware = (images, np.arange(8) % 2), {"num_gpus": 2, "device": "cpu"}
    settings = {"batch_size": 2, "train_steps": 1, **hardware}
    Image.fromarray(images[0]).save(folder / "part.png")
    announce("train")
    towers.train(Plain, data, model_dir=folder / "run", **settings)
    announce("evaluate")
    towers.evaluate(folder / "run", data, model=Plain, **hardware)
    announce("predict")
    towers.predict(folder / "run", folder / "part.png", model=Plain, output_dir=folder / "out")
    announce("check")
    assert towers.check(Plain, data, batch_size_per_gpu=1, **hardware).passed
    announce("export")
    export_run(str(folder / "run"), str(folder / "export"), model=Plain, force=True)
    announce("serve")
    served = LoadedModel(folder / "export" / "1")
    alone, among = (served.run(TENSOR, {"image": images[:count]}) for count in (1, 3))
    np.testing.assert_allclose(alone["probabilities"], among["probabilities"][:1], atol=1e-5)
    announce("keras")
    parts = [keras.layers.Conv2D(2, 3), keras.layers.GlobalAveragePooling2D()]
    net = keras.Sequential([keras.Input((16, 16, 3)), *parts])
    towers.train(towers.KerasModel(net), data, model_dir=folder / "keras", **settings)


def announce(part):
    print(f"\nPART {part}", flush=True)


if __name__ == "__main__":
    announce("unrouted")
    tf.nn.conv2d(tf.ones([1, 4, 4, 2]), tf.ones([3, 3, 2, 2]), 1, "SAME")
    announce("layers")
    run_random_layers(int(sys.argv[2]))
    run_commands(Path(sys.argv[1]))
