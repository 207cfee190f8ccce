import json

import numpy as np
import pytest
import tensorflow as tf
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import towers
from tests import processes
from tests.own_kit import POINTS, Line, assert_same_bits, line_with, stop_at, train
from towers import UserError
from towers.cli.main import main

CONSTANT = line_with(schedule="constant", warmup=0, optimizer="sgd")


class HalveEveryThird(towers.Hook):
    def __init__(self):
        self.seen = np.int64(0)

    def state(self):
        return {"seen": self.seen}

    def __call__(self, step):
        self.seen += 1
        if self.seen % 3 == 0:
            step.scale_rate(0.5)


class Reads(towers.Hook):
    def __init__(self, *names):
        self.names, self.steps = names, []

    def reads(self, step):
        return self.names if step > 1 else ()

    def __call__(self, step):
        self.steps.append(step)


def test_a_hook_changes_the_rate_and_its_state_resumes(tmp_path):
    steps = []
    whole = train(tmp_path / "whole", CONSTANT, hooks=[HalveEveryThird, steps.append])
    assert [step.learning_rate for step in steps] == [0.05] * 3 + [0.025] * 3 + [0.0125] * 2
    train(tmp_path / "stopped", CONSTANT, hooks=[HalveEveryThird(), stop_at(4)])
    assert_same_bits(train(tmp_path / "stopped", CONSTANT, hooks=HalveEveryThird()), whole)


def test_resuming_without_a_hook_that_had_state_is_pointed_out(tmp_path, capsys):
    train(tmp_path, hooks=[HalveEveryThird, stop_at(2)])
    train(tmp_path)
    assert "had the hook HalveEveryThird" in capsys.readouterr().err


@pytest.mark.parametrize("options", [{}, {"num_gpus": 3, "accumulate": 2}], ids=str)
def test_a_hook_reads_named_tensors(options, tmp_path):
    hook = Reads("prediction/y", "gradient/head/biases", "variable/head/biases")
    ones = POINTS | {"y": np.ones(23, "f")}
    train(tmp_path, CONSTANT, ones, hooks=hook, **options)
    first, second, third = (step.tensors for step in hook.steps[:3])
    assert not first and third["prediction/y"].shape == (5,)
    gradient = third["gradient/head/biases"]
    assert gradient == pytest.approx(2 * (third["prediction/y"] - 1).mean(), 1e-5)
    change = third["variable/head/biases"] - second["variable/head/biases"]
    assert change == pytest.approx(-0.05 * gradient, 1e-4)


@pytest.mark.parametrize(
    ("hook", "words"),
    [
        (Reads("variable/head/bias"), "Did you mean 'head/biases'"),
        (Reads("y"), "Unknown name to read 'y'"),
        (type("Keyed", (towers.Hook,), {"state": lambda _: {"by_step": {1: 2}}}), "not all text"),
        (type("Needy", (towers.Hook,), {"__init__": lambda _, patience: None}), "no arguments"),
        ("mlfow", "Did you mean 'mlflow'"),
        ("missing.py:hook", "no hook file"),
        (f"{__file__}:absent", "is no function"),
    ],
)
def test_mistakes_are_named(hook, words, tmp_path):
    with pytest.raises(UserError, match=words):
        train(tmp_path, hooks=hook)


@pytest.mark.parametrize(("answer", "steps"), [(np.True_, 1), (np.False_, 8), (1, 8)])
def test_only_a_true_boolean_stops_the_run(answer, steps, tmp_path):
    assert train(tmp_path, hooks=lambda step: answer)["optimizer/train/updates"] == steps


def test_the_command_line_adds_hooks(tmp_path, capsys):
    (tmp_path / "mine.py").write_text("def stop(step):\n    return step.step == 2\n")
    flags = processes.as_flags(model_dir=tmp_path / "run", hook=tmp_path / "mine.py:stop")
    assert main(["train", *flags]) == 0
    assert json.loads(capsys.readouterr().out)["stages"]["body"]["step"] == 2


def test_a_towers_summaries_are_written(tmp_path):
    class Telling(Line):
        def tower(self, batch, context):
            tf.summary.scalar("new", context.progress)
            tf.summary.histogram("inputs", batch["x"])
            tf.compat.v1.summary.scalar("old", context.progress * 2)
            return super().tower(batch, context)

    train(tmp_path, Telling, steps_per_log=5, num_gpus=2)
    events = EventAccumulator(str(tmp_path / "tensorboard/train")).Reload()
    assert [(event.step, event.value) for event in events.Scalars("old")] == [(5, 1.0)]
    assert tf.make_ndarray(events.Tensors("new")[0].tensor_proto) == 0.5
    assert "inputs" in events.Tags()["tensors"]


@pytest.mark.slow
def test_mlflow_gets_one_run_across_a_resume(tmp_path, monkeypatch):
    mlflow = pytest.importorskip("mlflow")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    settings, steps = {"steps_per_log": 2, "val_fraction": 0.2}, []
    train(tmp_path / "fit", hooks=["mlflow", stop_at(4), steps.append], **settings)
    train(tmp_path / "fit", hooks=["mlflow", steps.append], num_gpus=2, **settings)
    client = mlflow.MlflowClient()
    (run,) = client.search_runs([client.get_experiment_by_name("towergrad").experiment_id])
    assert (run.info.run_name, run.info.status) == ("fit", "FINISHED")
    assert (run.data.params["train.learning_rate"], run.data.tags["num_gpus"]) == ("0.05", "2")
    history = client.get_metric_history(run.info.run_id, "train/train/loss")
    assert [(m.step, m.value) for m in history] == [(s.step, s.losses["loss"]) for s in steps[1::2]]
    assert run.data.metrics["train/val/loss"] == steps[-1].validation["loss"]
