"""The same nets in Keras, trained by `fit` under MirroredStrategy on logical CPU devices."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers

CLASSES = 10


def convnet(net: Any) -> Any:
    for filters in (32, 64):
        net = layers.MaxPool2D()(layers.Conv2D(filters, 3, activation="relu")(net))
    net = layers.Flatten()(layers.Conv2D(64, 3, activation="relu")(net))
    return layers.Dense(CLASSES)(layers.Dense(64, activation="relu")(net))


def unet(net: Any) -> Any:
    def level(net: Any, width: int) -> Any:
        for _ in range(2):
            net = layers.ELU()(_normalized(net, width, 3))
        return layers.Dropout(0.2)(net) if width in (128, 256) else net

    skips = []
    for width in (32, 64, 128, 256):
        skips.append(level(net, width))
        net = layers.MaxPool2D()(skips[-1])
    net = level(net, 512)
    for skip in reversed(skips):
        net = layers.Conv2DTranspose(skip.shape[-1], 2, 2)(net)
        net = level(layers.Concatenate()([skip, net]), skip.shape[-1])
    return layers.Conv2D(CLASSES, 1)(net)


def resnet18(net: Any) -> Any:
    net = layers.MaxPool2D(3, 2, "same")(layers.ReLU()(_normalized(net, 64, 7, 2)))
    for width in (64, 64, 128, 128, 256, 256, 512, 512):
        stride = width // net.shape[-1]
        branch = _normalized(layers.ReLU()(_normalized(net, width, 3, stride)), width, 3)
        net = layers.ReLU()(branch + (net if stride == 1 else _normalized(net, width, 1, 2)))
    return layers.Dense(CLASSES)(layers.GlobalAveragePooling2D()(net))


def _normalized(net: Any, width: int, kernel: int, stride: int = 1) -> Any:
    """Batch norm is per replica, Keras's default, which is cheaper than a global one."""
    net = layers.Conv2D(width, kernel, stride, "same", use_bias=False)(net)
    return layers.BatchNormalization()(net)


def fit(
    model: str, shape: tuple[int, int, int], batch_size: int, towers: int
) -> Callable[[], object]:
    """One step on a prefetched batch, by the function that `fit` calls, so without its callbacks.

    Under MirroredStrategy, Keras 3 fails with any `steps_per_execution` above 1.
    """
    logical = [tf.config.LogicalDeviceConfiguration()] * towers
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], logical)
    strategy = tf.distribute.MirroredStrategy([f"/cpu:{index}" for index in range(towers)])
    with strategy.scope():
        image = keras.Input(shape)
        net = keras.Model(image, {f.__name__: f for f in (convnet, unet, resnet18)}[model](image))
        optimizer = keras.optimizers.Adam(1e-4)
        if model == "resnet18":
            optimizer = keras.optimizers.SGD(1e-4, 0.9, nesterov=True, weight_decay=5e-4)
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        net.compile(optimizer, loss)
    rng = np.random.default_rng(0)
    images = rng.random((batch_size, *shape), np.float32)
    labels = rng.integers(0, 2, (batch_size, *net.output_shape[1:-1]))
    data = tf.data.Dataset.from_tensors((images, labels)).repeat().prefetch(2)
    net.fit(data, steps_per_epoch=1, shuffle=False, verbose=0)
    iterator = iter(strategy.experimental_distribute_dataset(data))
    return lambda: net.train_function(iterator)
