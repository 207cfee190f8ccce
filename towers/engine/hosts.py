"""Small exchanges between hosts, outside the training step."""

from __future__ import annotations

import io
import threading
from collections.abc import Mapping
from concurrent.futures import Future

import numpy as np
import tensorflow as tf

from towers.engine.placement import Placement


def gather_bytes(placement: Placement, message: bytes) -> list[bytes]:
    """Every host's message, in the hosts' order. Returns once all have called it."""
    if placement.host.count == 1:
        return [message]
    lengths = _gather_words(placement, np.array([len(message)], np.int64))[:, 0]
    padded = message.ljust(8 * (int(lengths.max()) // 8 + 1), b"\0")
    rows = _gather_words(placement, np.frombuffer(padded, np.int64))
    return [row.tobytes()[:length] for row, length in zip(rows, lengths, strict=True)]


def gather_arrays(
    placement: Placement, arrays: Mapping[str, np.ndarray]
) -> list[dict[str, np.ndarray]]:
    if placement.host.count == 1:
        return [dict(arrays)]
    packed = io.BytesIO()
    np.savez(packed, allow_pickle=False, **arrays)
    messages = gather_bytes(placement, packed.getvalue())
    return [dict(np.load(io.BytesIO(message), allow_pickle=False)) for message in messages]


def _gather_words(placement: Placement, words: np.ndarray) -> np.ndarray:
    """Each host fills its own row of a table of zeros, and the tables are summed."""
    table = np.zeros((placement.host.count, len(words)), np.int64)
    table[placement.host.index] = words
    with tf.Graph().as_default() as graph, tf.compat.v1.device(placement.cpu):
        mine = tf.compat.v1.placeholder(tf.int64, table.shape)
        total = placement.host_group().sum(0, mine)
    result: Future[np.ndarray] = Future()

    def exchange() -> None:
        try:
            with placement.session(graph) as session:
                result.set_result(session.run(total, {mine: table}, placement.run_options()))
        except Exception as error:
            result.set_exception(error)

    # A worker's first run asks the chief for a step id until it gets one, whatever the time-out.
    # Waiting out here ends that, and lets Ctrl-C through.
    thread = threading.Thread(target=exchange, daemon=True)
    thread.start()
    thread.join(placement.host.timeout)
    if thread.is_alive():
        raise tf.errors.DeadlineExceededError(None, None, "Not every host has answered.")
    return result.result()
