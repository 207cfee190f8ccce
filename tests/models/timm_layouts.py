"""Random weights with the names and shapes of timm's models, written without our own models."""

import numpy as np
import pytest


class _Tensors(dict):
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def draw(self, name, shape, mean, deviation):
        self[name] = self.rng.standard_normal(shape, np.float32) * np.float32(deviation) + mean

    def layer(self, name, *shape, bias=False):
        self.draw(f"{name}.weight", shape, 0, np.sqrt(2 / np.prod(shape[1:])))
        if bias:
            self.draw(f"{name}.bias", shape[0], 0, 0.1)

    def norm(self, name, channels):
        for kind, mean in {"weight": 0.7, "bias": 0, "running_mean": 0, "running_var": 1}.items():
            self.draw(f"{name}.{kind}", channels, mean, 0.1)
        self[f"{name}.num_batches_tracked"] = np.array(7)


def resnet(depths, bottleneck=False, width=64, classes=10):
    tensors, channels = _Tensors(), width
    tensors.layer("conv1", width, 3, 7, 7)
    tensors.norm("bn1", width)
    for layer, depth in enumerate(depths):
        planes = width << layer
        shapes = [(planes, 1), (planes, 3), (4 * planes, 1)] if bottleneck else [(planes, 3)] * 2
        for index in range(depth):
            block, entering = f"layer{layer + 1}.{index}", channels
            for number, (outputs, kernel) in enumerate(shapes, 1):
                tensors.layer(f"{block}.conv{number}", outputs, channels, kernel, kernel)
                tensors.norm(f"{block}.bn{number}", channels := outputs)
            if entering != channels:
                tensors.layer(f"{block}.downsample.0", channels, entering, 1, 1)
                tensors.norm(f"{block}.downsample.1", channels)
    tensors.layer("fc", classes, channels, bias=True)
    return dict(tensors)


def resnet_file(folder, depths=(2, 2, 2, 2), bottleneck=False):
    path = str(folder / "net.safetensors")
    pytest.importorskip("safetensors.numpy").save_file(resnet(depths, bottleneck, width=4), path)
    return path


def vgg16(width=64, classes=10):
    tensors, channels, number = _Tensors(), 3, 0
    for factor, convolutions in ((1, 2), (2, 2), (4, 3), (8, 3), (8, 3)):
        for _ in range(convolutions):
            tensors.layer(f"features.{number}", width * factor, channels, 3, 3, bias=True)
            channels, number = width * factor, number + 2  # A ReLU takes a number too,
        number += 1  # and so does a pool.
    tensors.layer("pre_logits.fc1", 64 * width, channels, 7, 7, bias=True)
    tensors.layer("pre_logits.fc2", 64 * width, 64 * width, 1, 1, bias=True)
    tensors.layer("head.fc", classes, 64 * width, bias=True)
    return dict(tensors)


def dinov2(blocks=4, width=64):
    """In the layout of Transformers."""
    tensors = _Tensors()
    tensors.layer("embeddings.patch_embeddings.projection", width, 3, 14, 14, bias=True)
    tensors.draw("embeddings.cls_token", (1, 1, width), 0, 1)
    tensors.draw("embeddings.position_embeddings", (1, 37 * 37 + 1, width), 0, 0.3)
    for block in (f"encoder.layer.{number}" for number in range(blocks)):
        for name in ("attention.query", "attention.key", "attention.value", "output.dense"):
            tensors.layer(f"{block}.attention.{name}", width, width, bias=True)
        tensors.layer(f"{block}.mlp.fc1", 4 * width, width, bias=True)
        tensors.layer(f"{block}.mlp.fc2", width, 4 * width, bias=True)
        for number in (1, 2):
            tensors.draw(f"{block}.norm{number}.weight", width, 0.7, 0.1)
            tensors.draw(f"{block}.norm{number}.bias", width, 0, 0.1)
            tensors.draw(f"{block}.layer_scale{number}.lambda1", width, 0.3, 0.1)
    return dict(tensors)


def dinov2_file(folder):
    path = str(folder / "dinov2.safetensors")
    pytest.importorskip("safetensors.numpy").save_file(dinov2(), path)
    return path


def joined_files(folder):
    return f"{resnet_file(folder)},{dinov2_file(folder)}"
