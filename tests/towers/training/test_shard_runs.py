"""Whole runs with --shards, and what a run says about its hardware."""

import logging
import subprocess
import tomllib
from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf

import towers
from tests.engine_kit import Function, get_variable
from tests.tiny_models import BatchNormNet, Offset
from towers import Outputs, UserError
from towers.checking import make_report
from towers.cluster import gpus
from towers.cluster.hardware import local_placement
from towers.config.settings import Layer, Settings, merge_settings
from towers.config.sharding import with_default_shards
from towers.engine.placement import Placement
from towers.engine.slicing import Slicing
from towers.engine.transfers import seconds_to_move
from towers.models.segdecnet import SegDecNet
from towers.runs.checkpoints import StageRecord
from towers.training import stages
from towers.training.feature_cache import FeatureCache
from towers.training.trainer import Timing


def test_a_run_keeps_its_shards_and_its_bits_on_other_towers(tmp_path, caplog):
    def train(folder, **settings):
        summary = towers.train(BatchNormNet, model_dir=tmp_path / folder, stage="body", **settings)
        return summary["stages"]["body"]["digest"]

    whole = train("whole", shards=4)
    assert whole in caplog.text
    assert train("parts", shards=4, num_gpus=3, hooks=[lambda step: step.step == 4]) != whole
    for settings, message in [
        ({"num_gpus": 5}, "has 4 shards, too few for 5 towers"),
        ({"shards": 3}, "shards: was 4, now 3"),
        ({"accumulate": 2}, "do not go together"),
    ]:
        with pytest.raises(UserError, match=message):
            train("parts", **settings)
    assert train("parts", num_gpus=2, placement="mirrored") == whole
    assert train("parts") == whole  # It has ended.
    assert "will not end with the bits" not in caplog.text
    train("parts", precision="float16")
    assert "--precision was float32 and is now float16" in caplog.text
    assert towers.export(tmp_path / "whole", tmp_path / "export", force=True)["version"] == 1


def test_the_cache_computes_each_view_in_the_seat_that_it_will_take():
    cache = FeatureCache(Slicing(5, shards=3))  # Of 2, 2 and 1 rows.
    seats = cache._seats[[0, 0, 0, 1, 4]]
    table = cache._seated(np.arange(5), seats)
    for view, seat in enumerate(seats):
        assert view in table[:, cache._seats == seat]


class Counting(Offset):
    """Keeps state that the graph does not know of."""

    calls = iter(range(10**6))

    def tower(self, batch, context):
        noise = tf.numpy_function(lambda: np.float32(1e-7 * next(self.calls)), [], tf.float32)
        return super().tower(batch | {"target": batch["target"] + tf.reshape(noise, [])}, context)


def test_check_holds_shards_to_every_bit():
    settings = {"shards": 2, "stage": "first", "val_fraction": 0}
    data = Offset.samples(np.linspace(1, 2, 8))
    report = towers.check(Offset, data, precision="float32", **settings)
    assert str(report).endswith("Passed, with 2 shards and bit for bit.")
    assert "check it on several towers without --shards" in str(report)
    report = make_report(Counting, data, **settings)
    assert not report.passed
    assert 0 < max(each.largest_error for each in report.comparisons) < 1e-4
    assert "keeps state outside its variables" in str(report)


def test_a_gradient_that_is_not_finite_is_not_blamed_on_the_kernels():
    class Undefined(Offset):
        def tower(self, batch, context):
            return super().tower(batch | {"target": batch["target"] * np.nan}, context)

    data = Offset.samples(np.linspace(1, 2, 8))
    first = make_report(Undefined, data, shards=2, stage="first", val_fraction=0).comparisons[0]
    assert "not finite" in first.faults[0]
    assert not first.causes


def test_overflows_of_float16_are_no_divergence(tmp_path):
    def tower(batch, context):
        return Outputs({"loss": tf.cast(batch["features"][:, 0] * get_variable("v", []), "float")})

    class Steep(Function):
        task = towers.Task()

    data = {"features": np.full((4, 1), 2.0**14, np.float32)}
    settings = {"train_steps": 20, "batch_size": 1, "val_fraction": 0, "precision": "float16"}
    summary = towers.train(Steep(tower), data, model_dir=tmp_path, **settings)["stages"]["train"]
    assert (summary["step"], summary["skipped"]) == (20, 14)


@pytest.fixture
def pretend_gpus(monkeypatch):
    def pretend(*generations):
        details = [{"compute_capability": each} for each in generations]
        monkeypatch.setattr(tf.config, "list_physical_devices", lambda _: details)
        monkeypatch.setattr(tf.config.experimental, "get_device_details", dict)
        built = {"cuda_compute_capabilities": ["sm_70", "sm_80", "compute_90"]}
        monkeypatch.setattr(tf.sysconfig, "get_build_info", lambda: built)

    return pretend


@pytest.mark.parametrize("generation, waits", [((8, 6), False), ((12, 0), True)])
def test_a_gpu_newer_than_the_kernels_is_waited_for(pretend_gpus, caplog, generation, waits):
    pretend_gpus(generation)
    caplog.set_level(logging.INFO)
    assert (local_placement(Settings()).host.timeout > Settings().timeout) == waits
    assert ("compute capability 12.0" in caplog.text) == waits
    assert "--tf32" in caplog.text


def test_a_driver_whose_libraries_do_not_load_gets_a_warning(pretend_gpus, monkeypatch, caplog):
    pretend_gpus()
    said = "I0000 dso_loader.cc:77] Could not load dynamic library 'libcudnn.so.9'; dlerror: none"
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(gpus.ctypes.util, "find_library", lambda _: "libcuda.so.1")
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: SimpleNamespace(stderr=said))
    local_placement(Settings(device="cpu"))
    assert "libcudnn" not in caplog.text
    assert local_placement(Settings()).device_type == "cpu"
    [warning] = [each.message for each in caplog.records if each.levelno == logging.WARNING]
    assert "Could not load dynamic library 'libcudnn.so.9'" in warning
    assert ".[cuda]" in warning


@pytest.mark.parametrize(
    "moving, mirrored, said", [(0.4, False, True), (0.1, False, False), (0.4, True, False)]
)
def test_the_closing_line_names_mirrored(monkeypatch, moving, mirrored, said):
    monkeypatch.setattr(stages, "seconds_to_move", lambda *_: moving)
    placement = Placement(towers=2, device_type="gpu", mirrored=mirrored)
    record, timings = StageRecord(9, variables=["v"]), [Timing(steps=9, seconds=9)]
    advice = stages._advice_on_placement(placement, {"v": np.ones(3)}, record, timings)
    assert ("40% of a step; --placement mirrored" in advice) if said else not advice


def test_the_trip_of_the_variables_can_be_timed():
    assert seconds_to_move(Placement(towers=2), [1, 1000]) > 0


class Asking(BatchNormNet):
    same_bits = True


def test_a_model_that_asks_has_the_same_bits_on_any_towers_without_a_flag(tmp_path, monkeypatch):
    def train(folder, **settings):
        summary = towers.train(Asking, model_dir=tmp_path / folder, stage="body", **settings)
        stored = tomllib.loads((tmp_path / folder / "settings.toml").read_text())
        return summary["stages"]["body"]["digest"], stored["shards"], stored.get("shard_threads")

    monkeypatch.setattr("towers.config.sharding.usable_cores", lambda: 6)
    one = train("one")
    assert one[1:] == (2, 3) and train("eight", num_gpus=8) == one
    train("moved", hooks=[lambda step: step.step == 4])
    monkeypatch.setattr("towers.config.sharding.usable_cores", lambda: 64)
    assert train("moved", num_gpus=3) == one
    assert train("plain", shards="none", num_gpus=3)[1:] == ("none", None)
    assert train("given", shards=2)[1:] == (2, None)


def test_the_shards_of_a_model_stand_in_no_flags_way(tmp_path):
    towers.train(
        Asking, model_dir=tmp_path, stage="body", train_steps=2, batch_size_per_gpu=2, num_gpus=3
    )
    assert (
        tomllib.loads((tmp_path / "settings.toml").read_text())["stage"]["body"]["batch_size"] == 6
    )
    assert towers.train(Asking, model_dir=tmp_path, stage="body", train_steps=3, accumulate=2)
    assert towers.evaluate(tmp_path, num_gpus=5)["step"] == 3
    assert towers.check(Asking, stage="head", finite_differences=False).placement.shards is None


def test_shards_that_are_given_keep_their_wider_promise_and_a_subclass_takes_none(tmp_path):
    with pytest.raises(towers.UserError, match="Leave out --shard_threads"):
        towers.train("segdecnet", model_dir=tmp_path, shards=4, shard_threads=1)
    stored = Layer({"shards": 2, "shard_threads": 8})
    assert merge_settings([stored, Layer({"shards": 2})]).fixed_shards == 2
    models = SegDecNet(), type("Mine", (SegDecNet,), {})()
    chosen = [with_default_shards(Settings(device="cpu"), m, [], m.stages()) for m in models]
    assert [each.shards for each in chosen] == [2, None]
