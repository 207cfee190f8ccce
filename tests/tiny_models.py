"""Small models with their own data, for the tests and benchmarks of faults and hosts."""

from dataclasses import replace

import keras
import numpy as np
import tensorflow as tf
import tf_slim as slim

from towers import Collect, Dataset, Hook, Model, Outputs, Stage, Task, Turn, layers
from towers.data.adapters.arrays import ArraySource
from towers.models.segdecnet import SegDecNet


class Offset(Model):
    """Moves a + b towards each sample's "target", by a tenth of the gap a step.

    The moving statistic a/seen holds the last batch's mean of "aside", which no loss uses.
    """

    task = Task()

    def stages(self):
        common = {"optimizer": "sgd", "learning_rate": 0.05, "schedule": "constant", "warmup": 0}
        common |= {"batch_size": 1, "train_steps": 12}
        return [
            Stage("first", scopes="a", **common),
            Stage("second", scopes="b", needs="first", **common),
        ]

    def tower(self, batch, context):
        a, b = (tf.compat.v1.get_variable(f"{name}/value", initializer=0.0) for name in "ab")
        seen = tf.compat.v1.get_variable("a/seen", initializer=0.0, trainable=False)
        context.update(seen, tf.reduce_mean(batch["aside"]))
        return Outputs(losses={"gap": (a + b - batch["target"]) ** 2})

    @staticmethod
    def samples(target, aside=0.0):
        target = np.atleast_1d(np.float32(target))
        return {"target": target, "aside": np.broadcast_to(np.float32(aside), target.shape)}


class BatchNormNet(Model):
    """Two stages, with every kind of state that a resumed run must get right."""

    size: int = 8
    width: int = 4
    depth: int = 1

    def stages(self):
        common = {"batch_size": 7, "train_steps": 8, "average_decay": 0.9, "learning_rate": 0.02}
        return [
            Stage("body", augment=("flip", "shift", "contrast"), **common),
            Stage("head", scopes="head", needs="body", optimizer="momentum", **common),
        ]

    def read_data(self, data_dir):
        def draw(rng, count):
            labels = np.arange(count) % 3
            noise = rng.integers(0, 160, (count, self.size, self.size, 3))
            return {"image": (noise + 60 * np.eye(3)[labels, None, None]).astype("uint8")}, labels

        return None if data_dir else _dataset(draw, ("red", "green", "blue"))

    def tower(self, batch, context):
        net = batch["image"]
        for index in range(self.depth):
            net = slim.conv2d(
                net,
                self.width,
                3,
                normalizer_fn=layers.batch_norm,
                normalizer_params={"context": context},
                scope=f"body/conv{index}",
            )
        net = layers.dropout(tf.reduce_mean(net, [1, 2]), context, 0.25)
        logits = slim.fully_connected(net, context.num_classes, activation_fn=None, scope="head")
        loss = tf.nn.sparse_softmax_cross_entropy_with_logits(batch["label"], logits)
        return Outputs(losses={"class": loss}, predictions={"logits": logits})


class Unvalidated(BatchNormNet):
    """Nothing tells that it is still near chance, so it can be published after a step."""

    def read_data(self, data_dir):
        return replace(super().read_data(data_dir), val=None)


def _lagging(gradients, memory):
    """Scales by a number that follows the gradients from step to step."""
    size = 0.5 * memory.get("size", 1.0) + tf.linalg.global_norm(list(gradients.values()))
    memory.keep("size", size)
    return {name: gradient / size for name, gradient in gradients.items()}


class Plugged(BatchNormNet):
    """Every seam of a step at once: a Keras rule, a transform, turns, all_gather and a pass."""

    def stages(self):
        turns = Turn("contrast", "body"), Turn("class", "head")
        own = {"optimizer": keras.optimizers.SGD(momentum=0.5), "gradient_transforms": _lagging}
        collect = Collect(lambda found, _: {"bank": found["logits"]}, gathers="logits")
        return [
            Stage("body", turns=turns, batch_size=7, rate_scales={"head": 3}, **own),
            Stage("bank", scopes="bank", collect=collect, batch_size=5),
        ]

    def tower(self, batch, context):
        tf.compat.v1.get_variable("bank", [23, 3], trainable=False)
        outputs = super().tower(batch, context)
        logits = outputs.predictions["logits"]
        likeness = tf.matmul(logits, context.all_gather(logits), transpose_b=True)
        contrast = tf.nn.sparse_softmax_cross_entropy_with_logits(context.position, likeness)
        return Outputs({**outputs.losses, "contrast": contrast}, outputs.predictions)


class SlowsTheChief(Hook):
    def begin(self, start):
        self.factor = 0.5 if start.is_chief else 3

    def __call__(self, step):
        step.scale_rate(self.factor)


class SmallSegDecNet(SegDecNet):
    width: int = 4
    features: int = 8

    def read_data(self, data_dir):
        def draw(rng, count):
            labels = np.arange(count) % 2
            masks = np.zeros((count, 96, 16), "uint8")
            masks[np.arange(count), rng.integers(0, 96, count), 2:14] = labels[:, None]
            images = rng.integers(0, 128, masks.shape, "uint8") + 127 * masks
            return {"image": images, "mask": masks}, labels

        return _dataset(draw, ("good", "defective"))

    def image_size(self, typical):
        return typical


def _dataset(draw, class_names):
    """No split is a multiple of a batch, so epochs wrap and evaluation pads."""
    rng = np.random.default_rng(0)
    train, val, test = (ArraySource(*draw(rng, count)) for count in (23, 9, 5))
    return Dataset(train=train, val=val, test=test, class_names=class_names, name="drawn")
