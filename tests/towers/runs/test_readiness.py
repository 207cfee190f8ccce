"""Only finished, sound runs are published."""

import numpy as np
import pytest

import towers
from tests import inspection_kit as kit
from tests.line_kit import DarkSpots, part, write_parts
from tests.own_kit import stop_at
from tests.tiny_models import Offset, Unvalidated
from towers import Collect, Stage, TrainingError, UserError
from towers.cli.main import main


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    return write_parts(tmp_path_factory.mktemp("parts"))


def assert_refused(run, reason):
    with pytest.raises(UserError, match=f"{reason}.*--force"):
        towers.export(run, run.with_name("export"))
    assert not list(run.with_name("export").glob("[0-9]*"))


def test_a_stopped_run_is_published_once_it_has_finished_or_by_force(parts, tmp_path):
    kit.trained(DarkSpots, run := tmp_path / "run", parts, hooks=[stop_at(1)])
    assert_refused(run, "stopped at step 1 of 2")
    assert any("not ready" in note for note in towers.evaluate(run)["notes"])
    forced = ["export", f"--model_dir={run}", f"--export_dir={tmp_path / 'forced'}", "--force"]
    assert main(forced) == 0 and (tmp_path / "forced/1").exists()
    kit.trained(DarkSpots, run, parts, train_steps=4, hooks=[stop_at(3)])
    assert_refused(run, "stopped at step 3 of 4")
    kit.trained(DarkSpots, run, parts)
    assert towers.export(run, tmp_path / "export")["version"] == 1


def test_a_stopped_run_that_is_asked_for_no_more_gets_its_threshold_and_is_finished(
    parts, tmp_path
):
    run = kit.trained(DarkSpots, tmp_path / "run", parts, train_steps=90, hooks=[stop_at(1)])
    kit.trained(DarkSpots, run, parts, train_steps=1)
    assert towers.evaluate(run)["threshold_source"].startswith("an estimate")
    assert towers.export(run, tmp_path / "export")["step"] == 1


def test_a_hook_that_stops_training_keeps_it_from_publishing(parts, tmp_path):
    (tmp_path / "hook.py").write_text("def stop(step):\n    return True\n")
    flags = {"model": "tests.line_kit:DarkSpots", "data_dir": parts, "model_dir": tmp_path / "run"}
    flags |= {"hook": f"{tmp_path}/hook.py:stop", "export_dir": tmp_path / "export"}
    assert main(["train", *(f"--{name}={value}" for name, value in flags.items())]) == 2
    assert not list((tmp_path / "export").glob("[0-9]*"))


def test_every_usual_stage_must_be_trained_and_fresh(tmp_path):
    def train(**settings):
        towers.train(Unvalidated, model_dir=tmp_path / "run", val_fraction=0, **settings)

    train(stage="body", train_steps=1)
    assert_refused(tmp_path / "run", "stage head is not trained")
    train(stage="head", train_steps=1)
    train(stage="body", train_steps=2)
    assert_refused(tmp_path / "run", "stage head is stale")


def test_a_diverged_run_is_refused(tmp_path):
    with pytest.raises(TrainingError):
        towers.train(
            Offset, Offset.samples([np.nan] * 3), model_dir=tmp_path / "run", val_fraction=0
        )
    assert_refused(tmp_path / "run", "stage first diverged")


@pytest.mark.parametrize("model", [kit.Spots, kit.Shades])
def test_a_run_near_chance_is_refused(tmp_path, model):
    guessing = kit.source([52, 154, 51, 153], [0, 0, 1, 1])
    kit.trained(model, tmp_path / "run", kit.dataset(val=guessing))
    assert_refused(tmp_path / "run", "little better than chance")


class Remembering(DarkSpots):
    def stages(self):
        collect = Collect(lambda found, _: {"idle": np.float32(0)}, sums="score")
        return [Stage("remember", collect=collect, batch_size=4)]


def test_predict_refuses_a_memory_that_is_not_filled(parts, tmp_path):
    run = kit.trained(Remembering, tmp_path / "run", parts, hooks=[stop_at(1)])
    for images in ([part(0)[0]], parts / "good"):
        with pytest.raises(UserError, match="before it could judge anything"):
            towers.predict(run, images)


def test_the_newest_experiment_does_not_replace_another_runs_versions(parts, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    towers.export(kit.trained(DarkSpots, "runs/line", parts), "export")
    assert towers.export(None, "export")["version"] == 2
    kit.trained(DarkSpots, "runs/experiment", parts)
    with pytest.raises(UserError, match=r"versions of the run line.*--model_dir"):
        towers.export(None, "export")
