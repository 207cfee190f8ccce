import contextlib
import threading

import numpy as np
import pytest

from towers.serving.batching import Batcher


class Doubler:
    """Notes its calls, and refuses negative numbers."""

    def __init__(self):
        self.calls = []

    def run(self, signature, inputs):
        self.calls.append((signature, inputs["x"].tolist()))
        if (inputs["x"] < 0).any():
            raise ValueError("negative")
        return {"y": 2 * inputs["x"]}


def answers_to(requests, max_batch=4):
    """All of them arrive while the batcher is busy."""
    arrived = threading.Event()
    with contextlib.closing(Batcher(max_batch)) as batcher:
        batcher.submit(lambda _, inputs: arrived.wait() and inputs, "", {"x": np.zeros(1)})
        answers = [batcher.submit(m.run, name, {"x": np.array(x)}) for m, name, x in requests]
        arrived.set()
    return answers


def test_only_requests_of_one_version_and_signature_share_a_batch():
    old, new = Doubler(), Doubler()
    requests = [(old, "a", [1]), (new, "a", [2]), (old, "b", [3]), (old, "a", [4, 5])]
    requests += [(old, "a", [6, 7, 8, 9, 10]), (old, "a", [11])]
    for (_, _, x), answer in zip(requests, answers_to(requests), strict=True):
        assert answer.result()["y"].tolist() == [2 * value for value in x]
    assert old.calls == [("a", [1, 4, 5, 11]), ("b", [3]), ("a", [6, 7, 8, 9]), ("a", [10])]
    assert new.calls == [("a", [2])]


def test_a_bad_request_fails_alone():
    model = Doubler()
    answers = answers_to([(model, "", [x]) for x in (1, 2, -3, 4)])
    assert model.calls[0] == ("", [1, 2, -3, 4])
    with pytest.raises(ValueError, match="negative"):
        answers.pop(2).result()
    assert [answer.result()["y"].item() for answer in answers] == [2, 4, 8]
