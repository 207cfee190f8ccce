"""Says where a step's first value that is not finite came from."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from towers.engine.op_search import ancestors
from towers.engine.train_graph import TrainGraph, TurnOps
from towers.internals.tensorflow_names import forward_op
from towers.internals.user_frames import where


def what_failed(turn: TurnOps, losses: Mapping[str, float], norms: np.ndarray) -> str:
    """From what every step fetches. The backward pass reaches the last variable first."""
    if names := [n for n, value in losses.items() if n in turn.losses and not np.isfinite(value)]:
        return f"the loss {names[0]} is not finite"
    names = [
        name for name, norm in zip(turn.gradients, norms, strict=True) if not np.isfinite(norm)
    ]
    if not names:
        return "a regulariser, an update or a transformed gradient is not finite"
    others = f", and so are {len(names) - 1} before it" if names[1:] else ""
    return f"the gradient of {names[-1]} is not finite{others}"


def origin(
    session: tf.compat.v1.Session,
    graph: TrainGraph,
    turn: TurnOps,
    feeds: Sequence[Mapping[tf.Tensor, Any]],
) -> str:
    """Repeats the step, and follows such values back to an op whose inputs are all finite."""
    # The losses come first, since a gradient may be finite in spite of them.
    ends = [
        each.values if isinstance(each, tf.IndexedSlices) else each
        for share in turn.shares
        for each in reversed(share.values())
    ]
    tensors = [each for each in ancestors(ends, feeds[0]) if each.dtype.is_floating]
    with graph.graph.as_default(), tf.compat.v1.device(graph.plan.placement.cpu):
        flags = tf.stack([tf.reduce_all(tf.math.is_finite(each)) for each in tensors])
    for feed in feeds:
        bad = {
            t for t, is_fine in zip(tensors, session.run(flags, feed), strict=True) if not is_fine
        }
        tensor = next((each for each in ends if each in bad), None)
        while tensor is not None and tensor not in feed:
            # A constant's infinity is meant, as in a mask.
            earlier = [x for x in tensor.op.inputs if x in bad and x.op.type != "Const"]
            if not earlier:
                break
            tensor = earlier[0]
        if tensor is not None:
            return _described(graph, tensor)
    return ""


def _described(graph: TrainGraph, tensor: tf.Tensor) -> str:
    for name, given in graph.inputs.items():
        if given is tensor:
            return f"The batch's {name!r} holds a NaN or an infinity."
    for name in graph.model_variables:
        if tensor in graph.variables.values([name]):
            return f"The variable {name} holds a NaN or an infinity."
    op = forward_op(tensor.op)
    what = "the op" if op is tensor.op else "the gradient of the op"
    lines = where(op.traceback)
    return f"It begins at {what} {op.name} ({op.type})" + (f", from\n{lines}" if lines else ".")
