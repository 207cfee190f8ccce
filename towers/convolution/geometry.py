"""Where a convolution's windows lie, read from its op."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import tensorflow as tf


@dataclass(frozen=True)
class Geometry:
    """A convolution's attributes, with one entry for each axis of the image."""

    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    padding: str | tuple[tuple[int, int], ...]  # "SAME", "VALID", or zeros before and after.
    channels_last: bool

    @classmethod
    def of(cls, node: tf.compat.v1.NodeDef) -> Self:
        attributes = dict(node.attr)  # A saved graph leaves out those that have their default.

        def listed(name: str) -> list[int]:
            return list(attributes[name].list.i) if name in attributes else []

        channels_last = "data_format" not in attributes or attributes["data_format"].s[-1:] == b"C"
        axes = slice(1, -1) if channels_last else slice(2, None)
        strides, zeros = tuple(listed("strides")[axes]), listed("explicit_paddings")
        explicit = tuple(zip(zeros[::2], zeros[1::2], strict=True))[axes]
        dilations = tuple(listed("dilations")[axes]) or (1,) * len(strides)
        return cls(strides, dilations, explicit or attributes["padding"].s.decode(), channels_last)

    def margins(self, size: Sequence[int], kernel: Sequence[int]) -> list[tuple[int, int]]:
        """The zeros before and after each axis. The sizes may be tensors."""
        if not isinstance(self.padding, str):
            return list(self.padding)
        margins = []
        for side, taps, stride, dilation in zip(
            size, kernel, self.strides, self.dilations, strict=True
        ):
            lacking = (side - 1) // stride * stride + (taps - 1) * dilation + 1 - side
            total = (lacking + abs(lacking)) // 2 if self.padding == "SAME" else 0
            margins.append((total // 2, total - total // 2))
        return margins
