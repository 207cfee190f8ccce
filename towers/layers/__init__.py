"""slim-style layers that compute the same on any number of towers, and fast on CPUs."""

from towers.convolution.routes import plain_convolutions
from towers.layers.attending import attention
from towers.layers.convolution import conv2d
from towers.layers.following import teacher
from towers.layers.noise import dropout, stochastic_depth
from towers.layers.normalization import batch_norm, group_norm, instance_norm, layer_norm
from towers.layers.recomputation import recompute

__all__ = [
    "attention",
    "batch_norm",
    "conv2d",
    "dropout",
    "group_norm",
    "instance_norm",
    "layer_norm",
    "plain_convolutions",
    "recompute",
    "stochastic_depth",
    "teacher",
]
