"""Turns the failures that are no fault of the code into advice."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import tensorflow as tf

from towers.engine.placement import Placement
from towers.errors import TrainingError

LOST_PEER = (
    tf.errors.DeadlineExceededError,
    tf.errors.UnavailableError,
    tf.errors.AbortedError,
    tf.errors.CancelledError,
    tf.errors.FailedPreconditionError,  # A host that was restarted on its own.
)


@contextlib.contextmanager
def explained(placement: Placement) -> Iterator[None]:
    host = placement.host
    try:
        yield
    except (tf.errors.ResourceExhaustedError, MemoryError):
        remedy = "Raise --accumulate, which takes the same batch in several passes"
        if placement.shards:
            remedy = "Spread the shards over more GPUs, start a run with more --shards"
        raise TrainingError(
            f"Out of memory. {remedy}, or use a smaller --image_size or --batch_size."
        ) from None
    except LOST_PEER as error:
        if host.count > 1:
            raise TrainingError(
                "Another host died, never arrived, or kept this one waiting past --timeout "
                f"({host.timeout:g} s): {type(error).__name__}. See what the other hosts printed, "
                "then start the job again on all of them; it resumes from its last checkpoint."
            ) from None
        if isinstance(error, tf.errors.DeadlineExceededError):
            raise TrainingError(
                f"A step took longer than --timeout ({host.timeout:g} s). Raise it; if that does "
                "not help, check that every tower reaches each context.all_sum."
            ) from None
        raise
