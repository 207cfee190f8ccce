"""Pretrained nets side by side, as `--pretrained` names them."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import tensorflow as tf
import tf_slim as slim

from towers import Context, UserError
from towers.models.backbones import dinov2, resnet_trunk
from towers.models.backbones.dinov2 import DINOV2_SMALL, DinoV2
from towers.models.backbones.light import as_a_photograph
from towers.models.backbones.resnet_trunk import RESNET18
from towers.models.cells import covering, inside_of, regrid
from towers.models.common import upcast
from towers.models.timm_weights import read_tensors

AUTO = f"{RESNET18},{DINOV2_SMALL}"


class FeatureMap(NamedTuple):
    values: tf.Tensor  # [samples, height, width, channels], and 0 beyond the picture.
    inside: tf.Tensor  # [samples, height, width, 1]: 1 on the cells that the picture covers.
    stride: int  # The side of a cell, in pixels.


@dataclass(frozen=True)
class _ResNet:
    scope: str
    layout: str

    @property
    def strides(self) -> dict[str, int]:
        return {"layer2": 8, "layer3": 16}

    def weights(self, source: str) -> dict[str, np.ndarray]:
        return resnet_trunk.trunk_weights(self.layout, source, self.scope)

    def features(self, image: tf.Tensor, inside: tf.Tensor, context: Context) -> list[tf.Tensor]:
        def clear(net: tf.Tensor) -> tf.Tensor:
            stride = next(s for s in (1, 2, 4, 8, 16) if _grid(image, s) == list(net.shape[1:3]))
            return net * covering(inside, stride)

        lit = as_a_photograph(image)
        return resnet_trunk.trunk_features(self.layout, lit, context, clear, self.scope)

    def patches(self, maps: Sequence[FeatureMap]) -> FeatureMap:
        """Both layers on the coarser grid, each averaged over a cell's neighbours."""
        fine, coarse = (
            slim.avg_pool2d(upcast(each.values), 3, stride=1, padding="SAME") for each in maps
        )
        return maps[1]._replace(values=tf.concat([regrid(fine, 8, coarse, 16), coarse], -1))


@dataclass(frozen=True)
class _Transformer:
    scope: str
    layout: str

    @property
    def strides(self) -> dict[str, int]:
        return {f"block{n * self._net.blocks // 4}": dinov2.PATCH for n in (1, 2, 3, 4)}

    def weights(self, source: str) -> dict[str, np.ndarray]:
        weights = self._net.weights(read_tensors(source)[0])
        return {f"{self.scope}/{name}": value for name, value in weights.items()}

    def features(self, image: tf.Tensor, inside: tf.Tensor, context: Context) -> list[tf.Tensor]:
        with tf.compat.v1.variable_scope(self.scope, reuse=tf.compat.v1.AUTO_REUSE):
            return self._net.features(image, inside)

    def patches(self, maps: Sequence[FeatureMap]) -> FeatureMap:
        """The later half, which harmless grain and dust move less."""
        return maps[-1]._replace(values=upcast(tf.concat([each.values for each in maps[2:]], -1)))

    @property
    def _net(self) -> DinoV2:
        return DinoV2(*map(int, self.layout.split("x")))


_FAMILIES: dict[str, type[_ResNet | _Transformer]] = {"resnet": _ResNet, "dinov2": _Transformer}


def resolved(pretrained: str) -> str:
    """A run stores the names, so it stays as it is when the recommendation changes."""
    return ",".join(_names(",".join(AUTO if x == "auto" else x for x in _names(pretrained))))


def layouts_of(pretrained: str) -> tuple[str, ...]:
    """Such as `resnet-18x64`. A run stores them, and so needs the weights only when it starts."""

    def layout(source: str) -> str:
        if source == DINOV2_SMALL:  # Making the default model downloads nothing.
            return "dinov2-12x384"
        if source != RESNET18 and (found := dinov2.layout_of(read_tensors(source)[0], source)):
            return f"dinov2-{found}"
        return f"resnet-{resnet_trunk.layout_of(source)}"

    return tuple(map(layout, _names(pretrained)))


def _names(pretrained: str) -> list[str]:
    if os.path.exists(os.path.expanduser(pretrained)):  # A path may hold a comma.
        return [pretrained]
    names = [name.strip() for name in pretrained.split(",")]
    if not all(names) or len(set(names)) < len(names):
        raise UserError(f"--pretrained takes different names between commas, not {pretrained!r}.")
    return names


def _grid(image: tf.Tensor, stride: int) -> list[int]:
    return [-(-side // stride) for side in image.shape[1:3]]


class Backbone:
    """Pretrained nets, with their weights, their input scaling and their named feature maps.

    `pretrained` is as for the flag. Each net has the scope of its family, `resnet` or `dinov2`, and
    a second of one family that scope with a number. A stage trains a net if its scopes hold that,
    and otherwise each picture's maps are computed once. With the `layouts` of an earlier instance,
    only `weights` reads a file.
    """

    def __init__(self, pretrained: str = "auto", layouts: Sequence[str] | None = None) -> None:
        self.pretrained, self._nets = resolved(pretrained), list[_ResNet | _Transformer]()
        self.layouts = layouts = tuple(layouts or layouts_of(self.pretrained))
        for number, (family, _, layout) in enumerate((each.partition("-") for each in layouts), 1):
            if family not in _FAMILIES or not all(map(str.isdigit, layout.split("x", 1))):
                raise UserError("The option backbones is set by --pretrained. Leave it out.")
            is_taken = any(net.scope == family for net in self._nets)
            self._nets.append(
                _FAMILIES[family](f"{family}_{number}" if is_taken else family, layout)
            )

    @property
    def has_transformer(self) -> bool:
        return any(isinstance(net, _Transformer) for net in self._nets)

    @property
    def scopes(self) -> tuple[str, ...]:
        return tuple(net.scope for net in self._nets)

    def weights(self) -> dict[str, np.ndarray]:
        """By variable name, for `Model.initial_weights`."""
        if layouts_of(self.pretrained) != self.layouts:
            raise UserError(
                f"{self.pretrained} holds other nets than those of the run that the settings or "
                "--init_from come from. Give the same --pretrained as that run had."
            )
        pairs = zip(self._nets, _names(self.pretrained), strict=True)
        return {name: value for net, source in pairs for name, value in net.weights(source).items()}

    def features(self, batch: Mapping[str, tf.Tensor], context: Context) -> dict[str, FeatureMap]:
        """The maps of the batch's image in [0, 1], by names such as `resnet/layer2`.

        A picture that is padded is seen as if it stood alone.
        """
        image, inside = batch["image"], inside_of(batch)
        if outer := tf.compat.v1.get_variable_scope().name:
            raise UserError(f"A backbone has scopes of its own. Call it outside the scope {outer}.")
        context.pretrained_scopes += self.scopes
        found = {}
        for net in self._nets:
            maps = functools.partial(net.features, context=context)
            is_tuned = context.stage.tunes(net.scope)
            values = maps(image, inside) if is_tuned else context.frozen(maps, [image, inside])
            for (name, stride), each in zip(net.strides.items(), values, strict=True):
                found[f"{net.scope}/{name}"] = FeatureMap(each, covering(inside, stride), stride)
        return found

    def patches(self, features: Mapping[str, FeatureMap]) -> dict[str, FeatureMap]:
        """For each net, the one map in which a memory compares pictures."""
        return {
            net.scope: net.patches([features[f"{net.scope}/{name}"] for name in net.strides])
            for net in self._nets
        }
