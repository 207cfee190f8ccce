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
from towers.models.cells import rows_of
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

        `image` is in [0, 1]. Only patches with a pixel that is `inside` count.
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
        if image.shape[0] is None:  # In an export, whose runtimes need fixed shapes to be quick.
            return list(map(whole, self._masked(patches, used)))
        return list(map(whole, each_row(self._cropped, [patches, used], image.dtype)))

    def _cropped(self, tensors: list[tf.Tensor]) -> list[tf.Tensor]:
        """For one piece. It computes no patch beyond the picture."""
        patches, used = tensors
        spans = (_span(tf.reduce_max(used, axis)) for axis in (2, 1))
        (top, height), (left, width) = ([each[0] for each in span] for span in spans)
        inner = tf.slice(patches, [0, top, left, 0], [1, height, width, -1])
        weights = (_bicubic(tf.range(side)[None], side[None]) for side in (height, width))
        margins = [
            [0, 0],
            [top, used.shape[1] - top - height],
            [left, used.shape[2] - left - width],
            [0, 0],
        ]
        maps = (tf.pad(each, margins) for each in self._blocks(inner, *weights))
        return [tf.reshape(each, [*used.shape, self.width]) * used[..., None] for each in maps]

    def _masked(self, patches: tf.Tensor, used: tf.Tensor) -> list[tf.Tensor]:
        """The same, by hiding those patches from the others."""
        spans = (_span(tf.reduce_max(used, axis)) for axis in (2, 1))
        down, across = (
            _bicubic(tf.range(side) - first[:, None], length)
            for side, (first, length) in zip(used.shape[1:], spans, strict=True)
        )
        seen = tf.pad(rows_of(used), [[0, 0], [1, 0]], constant_values=1)
        return [each * used[..., None] for each in self._blocks(patches, down, across, seen)]

    def _blocks(
        self, patches: tf.Tensor, down: tf.Tensor, across: tf.Tensor, seen: tf.Tensor | None = None
    ) -> list[tf.Tensor]:
        """`down` and `across` resize the table of positions to each piece's picture."""
        dtype, width = patches.dtype, self.width
        count, rows, columns = (patches.shape[n] or tf.shape(patches)[n] for n in range(3))
        table = tf.reshape(
            _variable("positions", [_POSITIONS, _POSITIONS, width], dtype), [_POSITIONS, -1]
        )
        places = tf.reshape(tf.cast(down, dtype), [-1, _POSITIONS]) @ table
        places = tf.cast(across, dtype)[:, None] @ tf.reshape(
            places, [count, rows, _POSITIONS, width]
        )
        tokens = dense(tf.reshape(patches, [-1, 3 * PATCH**2]), width, "patches")
        tokens = tf.reshape(
            tokens + tf.reshape(places, [-1, width]), [count, rows * columns, width]
        )
        first = tf.tile(_variable("class_token", [1, width], dtype)[None], [count, 1, 1])
        tokens, maps = tf.concat([first, tokens], 1), []
        for block in range(self.blocks):
            with tf.compat.v1.variable_scope(str(block)):
                tokens += layers.attention(_normalized(tokens), width // _HEAD, seen, "attention")
                hidden = _gelu(
                    dense(tf.reshape(_normalized(tokens), [-1, width]), 4 * width, "fc1")
                )
                tokens += tf.reshape(
                    dense(hidden, width, "fc2"), [count, rows * columns + 1, width]
                )
            if (block + 1) % (self.blocks // 4) == 0:
                maps.append(tf.reshape(_normalized(tokens[:, 1:]), [count, rows, columns, width]))
        return maps


def _span(used: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Each row's first place that is used, and the length up to its last. Without any, 0 and 1."""
    places, flags = tf.range(used.shape[1]), tf.cast(used > 0, tf.int32)
    last = tf.reduce_max(places * flags, 1)
    first = last - tf.reduce_max((last[:, None] - places) * flags, 1)
    return first, last - first + 1


def _bicubic(places: tf.Tensor, sides: tf.Tensor) -> tf.Tensor:
    """[pieces, places, _POSITIONS]: the weights of PyTorch's resizing, not TensorFlow's."""
    counts, taps = tf.cast(sides, tf.float32)[:, None], np.arange(-2, _POSITIONS + 2)
    centres = (tf.cast(places, tf.float32) + 0.5) * (_POSITIONS / counts) - 0.5
    gaps = tf.minimum(tf.abs(centres[..., None] - taps.astype(np.float32)), 2)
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
