"""Models whose predictions follow from an image's pixels, so that tests know the right answer."""

import cv2
import numpy as np
import tensorflow as tf

import towers
from towers import Dataset, Model, Outputs, Stage, Task
from towers.data.adapters.arrays import ArraySource

SIZE = (16, 8)


class _Fixed(Model):
    def stages(self):
        return [Stage("train", batch_size=3, train_steps=2)]

    def tower(self, batch, context):
        idle = tf.compat.v1.get_variable("idle", initializer=0.0)
        grey = tf.reduce_mean(batch["image"], -1)
        loss = tf.reduce_max(grey, [1, 2]) + idle**2
        return Outputs({"peak": loss}, self.predict(grey, batch))


class Spots(_Fixed):
    """A bright pixel is a defect."""

    task = "defect"

    def predict(self, grey, batch):
        return {"score": tf.reduce_max(grey, [1, 2]), "mask": grey}


class Shades(_Fixed):
    """Class 1 is an image with a bright pixel."""

    def predict(self, grey, batch):
        peak = tf.reduce_max(grey, [1, 2])
        return {"logits": tf.stack([1 - peak, peak], -1)}


class Regions(_Fixed):
    task = "segmentation"

    def predict(self, grey, batch):
        return {"logits": tf.stack([1 - grey, grey], -1)}


class Gauge(_Fixed):
    """A user's task that overrides nothing. With `reads_gain`, an image is not all it needs."""

    task = Task()
    reads_gain: bool = False

    def predict(self, grey, batch):
        peak = tf.reduce_max(grey, [1, 2]) * (batch["gain"] if self.reads_gain else 1)
        return {"peak": peak, "both": tf.stack([peak, -peak], -1), "map": grey}


def spotted(peak, size=SIZE):
    """Black, but for its top left quarter."""
    image = np.zeros(size, np.uint8)
    image[: size[0] // 2, : size[1] // 2] = peak
    return image


def source(peaks, labels, names=None):
    images = np.stack([spotted(peak) for peak in peaks])
    masks = np.stack([spotted(label) for label in labels])
    gains = np.ones(len(peaks), np.float32)
    samples = ArraySource({"image": images, "mask": masks, "gain": gains}, np.array(labels))
    samples.names = names or samples.names
    return samples


def dataset(**fields):
    """On its validation split, the threshold is 0.321, between 51 and 153 of 255."""
    splits = {
        "train": source([0, 250, 10, 240], [0, 1, 0, 1]),
        "val": source([51, 153], [0, 1]),
        "class_names": ("dark", "bright"),
    }
    return Dataset(**splits | fields)


def trained(model, folder, data=None, **settings):
    return towers.train(model, data or dataset(), model_dir=str(folder), **settings)["model_dir"]


def save(path, image):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(cv2.imencode(path.suffix, image)[1].tobytes())
    return path


def load(path):
    return cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED)
