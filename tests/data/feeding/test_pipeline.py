import os
import threading

import numpy as np
import pytest

from towers import Source, Stage, UserError
from towers.data.feeding.loader import Loader
from towers.data.feeding.pipeline import EvaluationBatches, TrainingBatches, prefetched
from towers.engine.placement import Placement
from towers.engine.slicing import Slicing


class Counting(Source):
    def __init__(self, length):
        super().__init__(np.arange(length) % 2)
        self.reads = []

    def get(self, index):
        self.reads.append(index)
        return {"x": np.full(2, index)}


def test_the_cache_keeps_to_its_budget_and_changes_no_result():
    source = Counting(10)
    loader = Loader(source, dict, cache_bytes=4 * 24)
    for _ in range(2):
        source.reads.clear()
        indices = np.array([9, 0, 3, 9, 4, 1])
        assert (loader.take(indices)["x"] == indices[:, None]).all()
    assert source.reads == [4, 9]


def test_samples_of_another_shape_are_named():
    loader = Loader(Counting(3), lambda sample: {"x": np.zeros(sample["x"][0] + 1)})
    with pytest.raises(UserError, match="Sample 2 has"):
        loader.take(np.array([0, 2]))


def test_each_host_reads_only_its_share_of_the_same_global_batch():
    def rows(hosts, host):
        source = Counting(30)
        loader = Loader(source, dict)
        source.reads.clear()
        slicing = Slicing(7, 2, hosts=hosts, host=host)
        batch = TrainingBatches(loader, Stage("s", batch_size=7), slicing, 0, None)(3)
        assert sorted(source.reads) == sorted(batch["x"][:, 0])
        return batch["x"][:, 0].tolist()

    assert rows(2, 0) + rows(2, 1) == rows(1, 0)


@pytest.mark.parametrize("towers", [1, 3, 8])
def test_evaluation_has_each_sample_once(towers):
    batches = EvaluationBatches(Loader(Counting(9), dict), Slicing(4, towers))
    seen = [b["x"][b["real"] > 0, 0] for b in prefetched(batches, range(len(batches)))]
    assert np.concatenate(seen).tolist() == list(range(9))


@pytest.mark.parametrize("row_bytes", [1, 300_000])
@pytest.mark.parametrize("count", [1, 2, 17, 150])
def test_prefetching_gives_each_batch_once_and_in_order(count, row_bytes):
    numbers = range(5, 5 + count)
    batches = prefetched(lambda n: {"x": np.full((1, row_bytes), n, np.uint8)}, numbers)
    assert [batch["x"][0, -1] for batch in batches] == list(numbers)


def test_a_readers_error_arrives_as_itself():
    def load(number):
        if number == 4:
            raise UserError("bad file")
        return {"x": np.array([number])}

    with pytest.raises(UserError, match=r"^bad file$"):
        list(prefetched(load, range(2, 9)))


def test_loading_stays_parallel_with_shards_on_gpus(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    both = threading.Barrier(2, timeout=20)

    def load(number):
        if number:  # The first is loaded alone.
            both.wait()
        return {"x": np.array([number])}

    with Placement(device_type="gpu", shards=2).gpu_arithmetic():
        assert [batch["x"][0] for batch in prefetched(load, range(3))] == [0, 1, 2]
