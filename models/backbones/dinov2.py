"""DINOv2 (Oquab and others, 2023), a vision transformer, from weights in Transformers' layout."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from towers import UserError, layers
from towers.internals.row_loop import each_row
from towers.layers.attending import dense
from towers.models.pretrainable import imagenet_scaling, standardize

DINOV2_SMALL = "facebook/dinov2-small"
PATCH = 14
_POSITIONS = 37  # The side of the grid that it was trained on.
_HEAD = 64  # The channels of one head of attention.
_WIDEST = 48  # In patches. A larger input is seen in pieces, since attention's cost is quadratic.
_EPSILON = 1e-6
_PROJECTION = "embeddings.patch_embeddings.projection"

Tensors = Mapping[str, np.ndarray]


def layout_of(tensors: Tensors, source: str) -> str | None:
    """The blocks and the width, such as `12x384`. None for the weights of another net."""
    if "encoder.layer.0.layer_scale1.lambda1" not in tensors:
        return None
    blocks = sum(name.endswith("layer_scale1.lambda1") for name in tensors)
    width, *kernel = tensors[f"{_PROJECTION}.weight"].shape
    is_usual = (
        kernel == [3, PATCH, PATCH]
        and tensors["embeddings.position_embeddings"].shape[1] == _POSITIONS**2 + 1
        and "encoder.layer.0.mlp.fc1.weight" in tensors
        and "embeddings.register_tokens" not in tensors
    )
    if not is_usual or blocks % 4 or width % _HEAD:
        raise UserError(
            f"{source} is a kind of DINOv2 that is not supported. Give the small, base or large "
            f"one without registers, such as {DINOV2_SMALL}."
        )
    return f"{blocks}x{width}"


@dataclass(frozen=True)
class DinoV2:
    blocks: int
    width: int

    def weights(self, tensors: Tensors) -> dict[str, np.ndarray]:
        """Every scale and shift is folded into the dense layer beside it, which saves ops."""
        given = {name: value.astype(np.float64) for name, value in tensors.items()}
        positions = given["embeddings.position_embeddings"][0]
        weights = imagenet_scaling() | {
            "patches/weights": given[f"{_PROJECTION}.weight"].transpose(2, 3, 1, 0),
            "patches/biases": given[f"{_PROJECTION}.bias"],
            "class_token": given["embeddings.cls_token"][0] + positions[:1],
            "positions": positions[1:].reshape(_POSITIONS, _POSITIONS, -1),
        }
        weights["patches/weights"] = weights["patches/weights"].reshape(-1, self.width)
        folded: dict[str, tuple[str, str | None, str | int]] = {
            "attention/query": ("attention.attention.query", "norm1", 1),
            "attention/key": ("attention.attention.key", "norm1", 1),
            "attention/value": ("attention.attention.value", "norm1", 1),
            "attention/out": ("attention.output.dense", None, "layer_scale1.lambda1"),
            "fc1": ("mlp.fc1", "norm2", 1),
            "fc2": ("mlp.fc2", None, "layer_scale2.lambda1"),
        }
        for block in range(self.blocks):
            own = f"encoder.layer.{block}."
            for name, (layer, norm, scale) in folded.items():
                kernel, biases = given[f"{own}{layer}.weight"].T, given[f"{own}{layer}.bias"]
                if norm:
                    biases = biases + given[f"{own}{norm}.bias"] @ kernel
                    kernel = given[f"{own}{norm}.weight"][:, None] * kernel
                factor = given[own + scale] if isinstance(scale, str) else scale
                weights[f"{block}/{name}/weights"] = kernel * factor
                weights[f"{block}/{name}/biases"] = biases * factor
        return {name: value.astype(np.float32) for name, value in weights.items()}

    def features(self, image: tf.Tensor, inside: tf.Tensor) -> list[tf.Tensor]:
        """The normalised tokens after each quarter of the blocks, as maps with a cell a patch.

        `image` is in [0, 1]. Only patches with a pixel that is `inside` are computed.
        """
        grid = [math.ceil(side / PATCH) for side in image.shape[1:3]]
        down, across = (math.ceil(side / _WIDEST) for side in grid)
        height, width = math.ceil(grid[0] / down), math.ceil(grid[1] / across)

        def pieces(pixels: tf.Tensor) -> tf.Tensor:
            below, beside = down * height * PATCH, across * width * PATCH
            margins = [[0, 0], [0, below - image.shape[1]], [0, beside - image.shape[2]], [0, 0]]
            patches = tf.nn.space_to_depth(tf.pad(pixels, margins), PATCH)
            patches = tf.reshape(patches, [-1, height, across, width * patches.shape[-1]])
            patches = tf.transpose(patches, [0, 2, 1, 3])
            return tf.reshape(patches, [-1, height, width, PATCH**2 * pixels.shape[-1]])

        def whole(tokens: tf.Tensor) -> tf.Tensor:
            tokens = tf.reshape(tokens, [-1, across, height, width * self.width])
            tokens = tf.transpose(tokens, [0, 2, 1, 3])
            tokens = tf.reshape(tokens, [-1, down * height, across * width, self.width])
            return tokens[:, : grid[0], : grid[1]]

        patches, used = pieces(standardize(image) * inside), tf.reduce_max(pieces(inside), -1)
        return list(map(whole, each_row(self._piece, [patches, used], image.dtype)))

    def _piece(self, tensors: list[tf.Tensor]) -> list[tf.Tensor]:
        patches, used = (each[0] for each in tensors)
        (top, height), (left, width) = (_span(tf.reduce_max(used, axis)) for axis in (1, 0))
        inner = tf.slice(patches, [top, left, 0], [height, width, -1])
        tokens = dense(tf.reshape(inner, [-1, patches.shape[-1]]), self.width, "patches")
        tokens += self._positions(height, width, tokens.dtype)
        tokens = tf.concat([_variable("class_token", [1, self.width], tokens.dtype), tokens], 0)
        below, beside = used.shape[0] - top - height, used.shape[1] - left - width
        maps = []
        for block in range(self.blocks):
            with tf.compat.v1.variable_scope(str(block)):
                tokens += layers.attention(
                    _normalized(tokens)[None], self.width // _HEAD, "attention"
                )[0]
                hidden = _gelu(dense(_normalized(tokens), 4 * self.width, "fc1"))
                tokens += dense(hidden, self.width, "fc2")
            if (block + 1) % (self.blocks // 4) == 0:
                cells = tf.reshape(_normalized(tokens[1:]), [height, width, self.width])
                cells = tf.pad(cells, [[top, below], [left, beside], [0, 0]])
                maps.append(tf.reshape(cells, [1, *used.shape, self.width]) * used[..., None])
        return maps

    def _positions(self, height: tf.Tensor, width: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
        table = _variable("positions", [_POSITIONS, _POSITIONS, self.width], dtype)
        down, across = (tf.cast(_bicubic(side), dtype) for side in (height, width))
        rows = tf.reshape(down @ tf.reshape(table, [_POSITIONS, -1]), [-1, _POSITIONS, self.width])
        return tf.reshape(across[None] @ rows, [-1, self.width])


def _span(used: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The first place that is used and the length up to the last. If there is none, 0 and 1."""
    places, flags = tf.range(used.shape[0]), tf.cast(used > 0, tf.int32)
    last = tf.reduce_max(places * flags)
    first = last - tf.reduce_max((last - places) * flags)
    return first, last - first + 1


def _bicubic(side: tf.Tensor) -> tf.Tensor:
    """[side, _POSITIONS]: the weights of PyTorch's resizing, whose kernel is not TensorFlow's."""
    count, taps = tf.cast(side, tf.float32), np.arange(-2, _POSITIONS + 2)
    centres = (tf.cast(tf.range(side), tf.float32) + 0.5) * (_POSITIONS / count) - 0.5
    gaps = tf.minimum(tf.abs(centres[:, None] - taps.astype(np.float32)), 2)
    near, far = (1.25 * gaps - 2.25) * gaps * gaps + 1, -0.75 * (((gaps - 5) * gaps + 8) * gaps - 4)
    repeating_edges = np.eye(_POSITIONS, dtype=np.float32)[taps.clip(0, _POSITIONS - 1)]
    return tf.where(gaps <= 1, near, far) @ repeating_edges


def _normalized(tokens: tf.Tensor) -> tf.Tensor:
    return layers.layer_norm(tokens, _EPSILON, affine=False)


def _gelu(x: tf.Tensor) -> tf.Tensor:
    """TensorFlow's own takes erfc, which ONNX lacks."""
    return 0.5 * x * (1.0 + tf.math.erf(x * 0.5**0.5))


def _variable(name: str, shape: list[int], dtype: tf.DType) -> tf.Tensor:
    zeros = tf.compat.v1.zeros_initializer()
    return tf.compat.v1.get_variable(name, shape, dtype, zeros)
