"""What can go wrong in a run, on a model whose every step is known: a + b = 1 - 0.9 ** step."""

import json
import os
import re
import signal

import numpy as np
import pytest
import tensorflow as tf

import towers
from tests.processes import ROOT, read_metrics, read_tensors
from tests.tiny_models import Offset
from towers import Outputs, TrainingError, UserError
from towers.data.adapters.arrays import ArraySource
from towers.runs import checkpoints
from towers.training.feature_cache import FeatureCache
from towers.training.signals import Interrupted, stop_on_signals

ONE, HALF = Offset.samples(1), Offset.samples(0.5)


def train(model_dir, data=ONE, model=Offset, **settings):
    settings = {"stage": "first", "device": "cpu", "val_fraction": 0} | settings
    return towers.train(model, data, model_dir=model_dir, **settings)["stages"]


def after(steps):
    return pytest.approx(1 - 0.9**steps, rel=1e-5)


@pytest.mark.parametrize(
    "data",
    [Offset.samples([1, np.nan, 1], 2), Offset.samples([1, 1, 1], [2, np.inf, 2])],
    ids=["gradient", "moving_statistic"],
)
def test_a_step_that_is_not_finite_is_skipped_and_counted(tmp_path, capsys, data):
    summary = train(tmp_path, data, train_steps=36)["first"]
    assert (summary["step"], summary["skipped"]) == (36, 12)  # Over ten, but not in a row.
    state = read_tensors(tmp_path)
    assert (state["a/value"], state["a/seen"]) == (after(24), 2)
    assert capsys.readouterr().err.count("Warning: Skipped step") == 12
    assert not re.search("NaN|Infinity", (tmp_path / "metrics.jsonl").read_text())


def test_a_run_that_diverges_recovers_by_following_the_advice(tmp_path):
    settings = {"train_steps": 30, "steps_per_checkpoint": 1, "val_data": ONE}
    with pytest.raises(TrainingError, match=r"10 steps in a row.*lower --learning_rate"):
        train(tmp_path, learning_rate=1e6, **settings)
    assert 1e9 < abs(read_tensors(tmp_path)["a/value"]) < np.inf
    assert train(tmp_path, learning_rate=0.05, **settings)["first"]["skipped"] == 0
    assert read_tensors(tmp_path)["a/value"] == after(30)
    with pytest.raises(UserError, match="learning_rate of first"):  # Now it is settled again.
        train(tmp_path, learning_rate=0.01, **settings)


def test_a_later_stage_that_diverges_keeps_the_earlier_one(tmp_path):
    second = {"train_steps": 30, "learning_rate": 1e6}
    config = tmp_path / "steep.toml"
    config.write_text("[stage.second]\n" + "".join(f"{k} = {v}\n" for k, v in second.items()))
    with pytest.raises(TrainingError, match='call with stage="second"'):
        train(tmp_path, stage="all", config=config, steps_per_checkpoint=1)
    train(tmp_path, stage="second", config=config, learning_rate=0.05)
    state = read_tensors(tmp_path)
    assert (state["a/value"], state["a/value"] + state["b/value"]) == (after(12), after(42))
    steps = [(line["stage"], line["step"]) for line in read_metrics(tmp_path)]
    assert steps == sorted(set(steps))


class Huge(Offset):
    def tower(self, batch, context):
        gap = super().tower(batch, context).losses["gap"]
        side = 2**25 * tf.cast(batch["target"][0], tf.int32)  # Four petabytes.
        return Outputs(losses={"gap": gap * tf.reduce_max(tf.random.uniform([side, side]))})


@pytest.mark.slow  # TensorFlow waits ten seconds for memory to come free.
def test_running_out_of_memory_gives_advice(tmp_path):
    with pytest.raises(TrainingError, match=r"Out of memory.*--accumulate.*--image_size"):
        train(tmp_path, model=Huge)


def test_a_full_disk_is_not_taken_for_full_memory_and_the_run_resumes(tmp_path, monkeypatch):
    def no_space(*_):
        raise tf.errors.ResourceExhaustedError(None, None, "No space left on device")

    def fill_disk(step):
        if step.step == 5:
            monkeypatch.setattr(checkpoints, "_write_tensors", no_space)

    with pytest.raises(TrainingError, match="is the disk full"):
        train(tmp_path, steps_per_checkpoint=4, hooks=[fill_disk])
    assert read_tensors(tmp_path)["a/value"] == after(4)
    monkeypatch.undo()
    train(tmp_path)
    assert read_tensors(tmp_path)["a/value"] == after(12)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_the_step_and_starts_no_further_stage(tmp_path, number):
    handler = signal.getsignal(number)
    with pytest.raises(Interrupted, match=f"{number.name} and saved at step 5 of first") as caught:
        train(tmp_path, stage="all", hooks=[lambda s: s.step == 5 and signal.raise_signal(number)])
    assert caught.value.exit_status == 128 + number
    assert (read_tensors(tmp_path)["a/value"], read_tensors(tmp_path)["b/value"]) == (after(5), 0)
    assert signal.getsignal(number) is handler


def test_no_step_is_taken_on_a_feature_cache_that_a_signal_cut_short(tmp_path, monkeypatch):
    monkeypatch.setattr(FeatureCache, "fill", lambda *_: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(Interrupted, match="at step 0 of first"):
        train(tmp_path, hooks=[pytest.fail])


def test_a_second_ctrl_c_stops_at_once():
    with stop_on_signals() as request:
        signal.raise_signal(signal.SIGINT)
        assert request
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)


def test_while_a_run_trains_it_can_be_evaluated_but_not_trained(tmp_path):
    figures = []

    def meddle(step):
        if step.step == 5:
            with pytest.raises(UserError, match="Another trainer is running"):
                train(tmp_path)
            figures.append(towers.evaluate(tmp_path, ONE, model=Offset))

    train(tmp_path, steps_per_checkpoint=2, hooks=[meddle])
    assert (figures[0]["step"], figures[0]["loss"]) == (4, pytest.approx(0.9**8))
    assert read_tensors(tmp_path)["a/value"] == after(12)


def test_the_best_checkpoint_is_kept_and_patience_ends_a_stage(tmp_path, monkeypatch):
    """On its way to 1 the offset passes the validation target, nearest at step 7."""
    handed_over = {}
    monkeypatch.setattr(Offset, "on_trained", lambda _, weights: handed_over.update(weights))
    settings = {"val_data": HALF, "steps_per_eval": 1, "steps_per_checkpoint": 1, "patience": 3}
    train(tmp_path, hooks=[lambda step: step.step == 8], **settings)  # The count survives a stop.
    summary = train(tmp_path, **settings)["first"]
    assert (summary["best_step"], summary["step"], summary["stopped_early"]) == (7, 10, True)
    assert handed_over["a/value"] == after(7)
    for checkpoint, step in (("best", 7), ("last", 10)):
        figures = towers.evaluate(tmp_path, HALF, model=Offset, checkpoint=checkpoint)
        assert figures["loss"] == pytest.approx((0.5 - 0.9**step) ** 2, rel=1e-4)
    assert train(tmp_path, **settings)["first"]["step"] == 10
    assert train(tmp_path, **settings | {"patience": 4})["first"]["step"] == 11


def test_retraining_a_stage_makes_the_later_one_stale(tmp_path, capsys):
    train(tmp_path, stage="all")
    train(tmp_path, train_steps=14)
    assert "Stage second is now stale" in capsys.readouterr().err
    figures = towers.evaluate(tmp_path, ONE, model=Offset)
    assert figures["stage"] == "first" and "stage second is stale" in str(figures["notes"])
    train(tmp_path, stage="second", train_steps=3)
    assert read_tensors(tmp_path)["optimizer/second/updates"] == 3
    assert [read_metrics(tmp_path)[-1][name] for name in ("attempt", "step")] == [2, 3]


def test_a_folder_of_a_newer_format_is_refused_by_name(tmp_path):
    (tmp_path / "run.json").write_text(json.dumps({"format_version": 99}))
    for use in (train, towers.evaluate):
        with pytest.raises(UserError, match=r"run\.json has format version 99.*Upgrade"):
            use(tmp_path)
    assert os.listdir(tmp_path) == ["run.json"]


def test_a_folder_that_cannot_hold_a_run_is_refused(tmp_path):
    (tmp_path / "checkpoint").write_text("another program's")
    for path, message in (
        (tmp_path, "no towergrad run wrote"),
        (tmp_path / "checkpoint", "is a file"),
    ):
        with pytest.raises(UserError, match=message):
            train(path)
    assert os.listdir(tmp_path) == ["checkpoint"]


def test_a_run_needs_no_local_file_system():
    folder = "ram://runs/offset"
    for steps in (6, 12):
        train(folder, train_steps=steps, steps_per_checkpoint=2, steps_per_log=1)
    assert towers.evaluate(folder, ONE, model=Offset)["loss"] == pytest.approx(0.9**24, rel=1e-4)
    with tf.io.gfile.GFile(f"{folder}/metrics.jsonl") as file:
        assert [json.loads(line)["step"] for line in file.read().splitlines()] == [*range(1, 13)]
    assert len(tf.io.gfile.listdir(f"{folder}/checkpoints")) == 2 * 3


def test_no_source_file_unpickles():
    unpickles = re.compile(r"(import|from) (pickle|joblib|shelve|dill)\b|allow_pickle=True")
    sources = [path for top in ("towers", "models", "data") for path in (ROOT / top).rglob("*.py")]
    assert sources and not [path for path in sources if unpickles.search(path.read_text())]


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="counts threads in /proc")
def test_steps_that_sum_over_towers_leave_no_threads_behind(tmp_path):
    threads = []
    hooks = [lambda _: threads.append(len(os.listdir("/proc/self/task")))]
    train(tmp_path, num_gpus=2, placement="mirrored", batch_size=2, train_steps=60, hooks=hooks)
    assert threads[-1] - threads[9] < 25


class Vanishing(ArraySource):
    is_gone = False

    def get(self, index):
        if self.is_gone:
            raise FileNotFoundError("The share was unmounted.")
        return super().get(index)


@pytest.mark.parametrize("split, last", [("train", 400), ("val", 3)])
def test_data_that_vanishes_saves_the_run(tmp_path, split, last):
    splits = {name: Vanishing(Offset.samples([1, 1])) for name in ("train", "val")}
    settings = {"data": towers.Dataset(**splits), "train_steps": last, "steps_per_eval": last}

    def vanish(step):
        splits[split].is_gone = True

    with pytest.raises(TrainingError, match=r"unmounted\.\n.* saved at step [1-9]"):
        train(tmp_path, hooks=[vanish], cache_gb=0, **settings)
    taken = read_tensors(tmp_path)["optimizer/first/updates"]
    assert read_tensors(tmp_path)["a/value"] == after(taken)
    splits[split].is_gone = False
    summary = train(tmp_path, **settings)["first"]
    assert summary["validation"]["loss"] == pytest.approx(0.81**last, abs=1e-6)
