"""slim-style layers that compute the same on any number of towers, and fast on CPUs."""

from towers.convolution.routes import plain_convolutions
from towers.layers.convolution import conv2d
from towers.layers.noise import dropout
from towers.layers.normalization import batch_norm, group_norm, instance_norm

__all__ = ["batch_norm", "conv2d", "dropout", "group_norm", "instance_norm", "plain_convolutions"]
