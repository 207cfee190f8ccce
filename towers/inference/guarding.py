"""Runs the guard's graph beside a model, to learn its limits and to hold frames to them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from towers.data.geometry.roi import Roi
from towers.engine.placement import Placement
from towers.tasks.defect.guard.limits import Limits
from towers.tasks.defect.guard.measures import lattice, measure

# From images, and how much of each its picture covers.
OnFrames = Callable[[np.ndarray, Sequence[Sequence[int]]], Any]


def finding_causes(
    limits: Limits, roi: Roi | None, like: np.ndarray
) -> contextlib.AbstractContextManager[OnFrames]:
    """For images with the type and the channels of `like`."""
    return _running(lambda images, sizes: limits.causes(images, sizes, lattice(roi)), like)


def measuring(
    span: tuple[float, float], roi: Roi | None, like: np.ndarray
) -> contextlib.AbstractContextManager[OnFrames]:
    return _running(lambda images, sizes: measure(images, sizes, lattice(roi), span), like)


@contextlib.contextmanager
def _running(build: Callable[..., Any], like: np.ndarray) -> Iterator[OnFrames]:
    with tf.Graph().as_default() as graph:
        images = tf.compat.v1.placeholder(like.dtype, [None, None, None, like.shape[2]])
        sizes = tf.compat.v1.placeholder(tf.int32, [None, 2])
        results = build(images, sizes)
    with contextlib.closing(Placement().session(graph)) as session:
        yield lambda pixels, covered: session.run(results, {images: pixels, sizes: covered})
