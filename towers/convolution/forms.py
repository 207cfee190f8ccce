"""Other forms of a convolution and its gradients, with the same values, for `onednn.py`."""

from __future__ import annotations

import math
import operator

import numpy as np
import tensorflow as tf

from towers.convolution.dft_plan import LARGEST_DIRECT_KERNEL
from towers.convolution.geometry import Geometry

_FEW_OUTPUTS = 4
_WIDEST_VECTOR = 16  # Of float32 channels.


def conv2d_as_volume(inputs: tf.Tensor, kernel: tf.Tensor, geometry: Geometry) -> tf.Tensor:
    """As a 3-D convolution of depth 1, which is fast on one image too."""
    inputs, padding = _channels_last(inputs, geometry), geometry.padding
    if not isinstance(padding, str):
        inputs, padding = tf.pad(inputs, [(0, 0), *padding, (0, 0)]), "VALID"
    outputs = tf.raw_ops.Conv3D(
        input=tf.expand_dims(inputs, 1),
        filter=tf.expand_dims(kernel, 0),
        strides=[1, 1, *geometry.strides, 1],
        padding=padding,
        dilations=[1, 1, *geometry.dilations, 1],
    )
    outputs = tf.squeeze(outputs, 1)
    return outputs if geometry.channels_last else tf.transpose(outputs, [0, 3, 1, 2])


def filter_gradient_in_pieces(op: tf.Operation) -> tf.Tensor | None:
    """The fast code takes no dilation, large kernel, kernel beyond the image, or padding in depth.

    So the image is padded first, and each piece of the kernel gets its own view of it. Groups are
    taken one by one where there are three channels, which that code mistakes for a colour image.
    A strided kernel of one tap, on fewer channels than a vector holds, gets a wrong gradient and
    overruns a buffer (oneDNN's issue 6035), so that is a matrix product.
    """
    geometry, shape = Geometry.of(op.node_def), op.outputs[0].shape
    if not shape.is_fully_defined():
        return None
    *kernel, depth, filters = shape.as_list()
    inputs, upstream = (_channels_last(op.inputs[index], geometry) for index in (0, 2))
    _, *size, channels = inputs.shape.with_rank(len(shape)).as_list()
    is_depthwise = op.type.startswith("Depthwise")
    groups = depth if is_depthwise else (channels or depth) // depth
    apart = groups if 3 in (channels, depth) else 1
    limits = (min(side or 0, LARGEST_DIRECT_KERNEL) for side in size)
    fits = all(map(operator.le, kernel, limits)) and math.prod(kernel[:-2]) == 1
    may_overrun = max(geometry.strides) > 1 and depth < _WIDEST_VECTOR
    if fits and max(geometry.dilations) == apart == 1 and not (may_overrun and max(kernel) == 1):
        return None
    ends = [depth // apart, filters] if is_depthwise else [depth, filters // apart]

    def gradient(view: tf.Tensor, upstream: tf.Tensor, piece: list[int]) -> tf.Tensor:
        """Of a piece of the kernel, whose extent has been chosen for the first axes."""
        if (axis := len(piece)) == len(kernel):
            if may_overrun and max(piece) == 1:
                view = view[:, *(slice(None, None, stride) for stride in geometry.strides)]
                return tf.reshape(_tap_gradient(view, upstream, groups // apart), [*piece, *ends])
            return getattr(tf.raw_ops, op.type)(
                input=view,
                filter_sizes=[*piece, *ends],
                out_backprop=upstream,
                strides=[1, *geometry.strides, 1],
                padding="VALID",
            )
        dilation, parts = geometry.dilations[axis], []
        most = LARGEST_DIRECT_KERNEL if dilation == 1 else 1
        reach = (_sides(upstream)[axis] - 1) * geometry.strides[axis]
        for start in range(0, kernel[axis], most):
            taps = min(most, kernel[axis] - start)
            rows = slice(start * dilation, start * dilation + reach + taps)
            parts.append(gradient(view[:, *[slice(None)] * axis, rows], upstream, [*piece, taps]))
        return tf.concat(parts, axis)

    padded = tf.pad(inputs, [(0, 0), *geometry.margins(_sides(inputs), kernel), (0, 0)])
    pairs = zip(tf.split(padded, apart, -1), tf.split(upstream, apart, -1), strict=True)
    return tf.concat([gradient(*pair, []) for pair in pairs], -2 if is_depthwise else -1)


def input_gradient_without_stride(op: tf.Operation) -> tf.Tensor | None:
    """With a stride, a lone channel or filter a group, and few outputs, there is no fast code.

    So the upstream gradient is spread out with zeros, as if every window had an output.
    """
    geometry, (_, kernel, upstream) = Geometry.of(op.node_def), op.inputs
    shapes = op.outputs[0].shape, kernel.shape, upstream.shape
    if not geometry.channels_last or not all(shape.is_fully_defined() for shape in shapes):
        return None
    (batch, *size, channels), (*taps, depth, filters), (_, *outputs, _) = shapes
    is_lone = op.type.startswith("Depthwise") or depth == 1 or filters * depth == channels
    if not is_lone or max(geometry.strides) == 1 or min(outputs) > _FEW_OUTPUTS:
        return None
    margins = geometry.margins(size, taps)
    padded = [side + sum(margin) for side, margin in zip(size, margins, strict=True)]
    for axis, (stride, dilation) in enumerate(
        zip(geometry.strides, geometry.dilations, strict=True)
    ):
        windows, off = np.divmod(np.arange(padded[axis] - (taps[axis] - 1) * dilation), stride)
        upstream = tf.pad(upstream, [(0, int(a == axis + 1)) for a in range(len(size) + 2)])
        upstream = tf.gather(upstream, np.where(off, outputs[axis], windows), axis=axis + 1)
    whole = getattr(tf.raw_ops, op.type)(
        input_sizes=[batch, *padded, channels],
        filter=kernel,
        out_backprop=upstream,
        strides=[1] * (len(size) + 2),
        padding="VALID",
        dilations=[1, *geometry.dilations, 1],
    )
    return tf.slice(whole, [0, *(before for before, _ in margins), 0], [batch, *size, channels])


def _tap_gradient(pixels: tf.Tensor, upstream: tf.Tensor, groups: int) -> tf.Tensor:
    """[channels of a group, groups, filters of a group], from one pixel for each output."""
    left, right = (
        tf.transpose(tf.reshape(each, [-1, groups, tf.shape(each)[-1] // groups]), [1, 0, 2])
        for each in (pixels, upstream)
    )
    return tf.transpose(tf.matmul(left, right, transpose_a=True), [1, 0, 2])


def _sides(images: tf.Tensor) -> list[int]:
    sides = images.shape.as_list()[1:-1]
    return [side or tf.shape(images)[axis] for axis, side in enumerate(sides, 1)]


def _channels_last(images: tf.Tensor, geometry: Geometry) -> tf.Tensor:
    order = [0, *range(2, len(geometry.strides) + 2), 1]
    return images if geometry.channels_last else tf.transpose(images, order)
