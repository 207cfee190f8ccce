"""A run that is stopped in any way, and started again, ends as if nothing had happened."""

import os
import shutil
import signal

import numpy as np
import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

import towers
from tests import processes
from tests.processes import Trainer, differences, newest_checkpoint, read_metrics, read_tensors
from tests.tiny_models import BatchNormNet, SmallSegDecNet
from towers.runs.folder import RunFolder


class Crash(Exception):
    pass


def train(model_dir, model=BatchNormNet, **settings):
    defaults = {"num_gpus": 2, "steps_per_checkpoint": 3, "steps_per_log": 1, "steps_per_eval": 8}
    return towers.train(model, model_dir=model_dir, device="cpu", **defaults | settings)


def crash(model_dir, stage, step, /, **settings):
    def hook(done):
        if (done.stage, done.step) == (stage, step):
            raise Crash

    with pytest.raises(Crash):
        train(model_dir, hooks=[hook], **settings)


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    return train(tmp_path_factory.mktemp("undisturbed"))["model_dir"]


@pytest.fixture(scope="module")
def crashed(tmp_path_factory):
    """At step 8 of the first stage. Steps 3 and 6 are saved."""
    folder = tmp_path_factory.mktemp("crashed")
    crash(folder, "body", 8)
    return folder


@pytest.fixture(scope="module")
def resumed(crashed, tmp_path_factory):
    """Falls back on step 3, since step 6 is damaged, and crashes again as the next stage begins."""
    folder = shutil.copytree(crashed, tmp_path_factory.mktemp("resumed") / "run")
    os.truncate(next(folder.glob("checkpoints/ckpt-000002.data*")), 10)
    crash(folder, "head", 1)
    train(folder)
    return folder


def test_weights_optimiser_averages_and_log_are_bit_identical(resumed, undisturbed):
    assert not differences(resumed, undisturbed)
    kinds = ("average/head/weights", "optimizer/body/head/weights/v", "moving_variance", "momentum")
    assert all(any(name.endswith(kind) for name in read_tensors(resumed)) for kind in kinds)


def test_windows_give_way_to_whole_images_at_the_same_step_after_a_crash(tmp_path):
    sides = []

    class Watched(BatchNormNet):
        def tower(self, batch, context):
            if context.training and context.stage.batch_size > 2:  # Not a checkpoint's probe.
                sides.append(batch["image"].shape[1])
            return super().tower(batch, context)

    settings = {"model": Watched, "stage": "body", "window": "6x6", "whole_share": 0.5}
    settings["num_gpus"] = 1
    train(tmp_path / "whole", **settings)
    assert sides == [6, 8]
    for step, saved in ((4, 3), (5, 4), (8, 6)):  # The switch is after step 4.
        crash(tmp_path / "crashed", "body", step, **settings)
        assert RunFolder(str(tmp_path / "crashed")).checkpoints.load()[0].record.step == saved
    train(tmp_path / "crashed", **settings)
    assert not differences(tmp_path / "crashed", tmp_path / "whole")


def test_the_logs_show_each_step_once(resumed):
    for stage in ("body", "head"):
        lines = [line for line in read_metrics(resumed) if line["stage"] == stage]
        events = EventAccumulator(str(resumed / "tensorboard" / stage)).Reload()
        assert [line["step"] for line in lines if line["split"] == "train"] == [*range(1, 9)]
        assert [event.step for event in events.Tensors("train/loss")] == [*range(1, 9)]


def test_a_run_resumes_on_another_tower_count(crashed, undisturbed, tmp_path):
    steps = []
    train(shutil.copytree(crashed, tmp_path / "run"), num_gpus=1, hooks=[steps.append])
    assert steps[0].step == 7
    found = read_tensors(tmp_path / "run")
    for name, expected in read_tensors(undisturbed).items():
        np.testing.assert_allclose(found[name], expected, rtol=1e-4, atol=1e-6, err_msg=name)


def test_a_finished_run_is_left_as_it_is(undisturbed, capsys):
    before, steps = newest_checkpoint(undisturbed), []
    assert train(undisturbed, hooks=[steps.append])["stages"]["head"]["step"] == 8
    assert not steps and newest_checkpoint(undisturbed) == before
    assert "A larger --train_steps continues it" in capsys.readouterr().err


@pytest.mark.slow
def test_segdecnet_resumes_bit_for_bit_on_cached_features(tmp_path):
    settings = {"model": SmallSegDecNet, "train_steps": 16, "views": 1, "num_gpus": 3}
    train(tmp_path / "undisturbed", **settings)
    crash(tmp_path / "resumed", "dec", 11, **settings)
    train(tmp_path / "resumed", **settings)
    assert not differences(tmp_path / "resumed", tmp_path / "undisturbed")


@pytest.mark.slow
def test_a_process_survives_ctrl_c_sigterm_and_sigkill(tmp_path):
    folder = tmp_path / "run"
    settings = {"stage": "body", "train_steps": 400, "steps_per_checkpoint": 20}
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGKILL):
        before = newest_checkpoint(folder)
        with Trainer(model_dir=folder, **settings) as trainer:
            assert trainer.wait_until(lambda last=before: newest_checkpoint(folder) > last)
            os.kill(trainer.pid, number)
            if number == signal.SIGKILL:
                assert trainer.exit_status() == -number
                continue
            assert trainer.exit_status() == 128 + number
            step = read_tensors(folder)["optimizer/body/updates"]
            said, command = trainer.messages.splitlines()[-1].split(" To resume: ")
            assert said == f"Stopped by {number.name} and saved at step {step} of body."
            assert command.startswith("python train.py ") and f"--model_dir={folder}" in command
    processes.train(model_dir=folder, **settings)  # The killed trainer's lock is gone.
    processes.train(model_dir=tmp_path / "undisturbed", **settings)
    assert not differences(folder, tmp_path / "undisturbed")
