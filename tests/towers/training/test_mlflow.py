"""The MLflow hook, when its real store fails."""

import os
import socket
import sqlite3
import subprocess
import sys

import pytest

import towers
from tests.own_kit import stop_at, train
from tests.processes import newest_checkpoint
from towers import UserError

pytestmark = pytest.mark.slow
mlflow = pytest.importorskip("mlflow")
SETTINGS = {"steps_per_log": 1}


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    return mlflow.MlflowClient()


@pytest.fixture
def dead_server():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        yield f"http://me:secret@127.0.0.1:{unheard.getsockname()[1]}"


def only_run(store):
    [run] = store.search_runs([store.get_experiment_by_name("towergrad").experiment_id])
    return run.info


def logged_steps(store):
    history = store.get_metric_history(only_run(store).run_id, "train/train/loss")
    return sorted(metric.step for metric in history)


def last_step(tensors):
    return tensors["optimizer/train/updates"]


def test_figures_wait_for_a_store_that_fails_for_a_while(tmp_path, store, caplog):
    def disturb(step):
        if names := {2: ("metrics", "away"), 5: ("away", "metrics")}.get(step.step):
            with sqlite3.connect(tmp_path / "mlflow.db") as database:
                database.execute("ALTER TABLE {} RENAME TO {}".format(*names))

    train(tmp_path / "run", hooks=["mlflow", disturb], **SETTINGS)
    assert caplog.text.count("MLflow's store failed") == 1
    assert logged_steps(store) == list(range(1, 9)) and only_run(store).status == "FINISHED"


@pytest.mark.parametrize("resumes", [True, False])
def test_a_deleted_run_is_followed_by_a_new_one(tmp_path, store, resumes):
    def delete(step):
        if step.step == 4:
            store.delete_run(only_run(store).run_id)

    if resumes:
        train(tmp_path / "run", hooks=["mlflow", stop_at(4), delete], **SETTINGS)
    assert last_step(train(tmp_path / "run", hooks=["mlflow", delete], **SETTINGS)) == 8
    assert logged_steps(store) == [5, 6, 7, 8]


def test_a_run_resumes_while_the_server_is_down(tmp_path, store, dead_server, monkeypatch, caplog):
    train(tmp_path / "run", hooks=["mlflow", stop_at(4)], **SETTINGS)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", dead_server)
    assert last_step(train(tmp_path / "run", hooks="mlflow", **SETTINGS)) == 8
    assert "which metrics.jsonl has" in caplog.text and "secret" not in caplog.text


def test_a_store_that_never_worked_stops_the_run_before_a_step(tmp_path, dead_server, monkeypatch):
    for uri in (dead_server, str(tmp_path / "folder")):
        monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
        steps = []
        with pytest.raises(UserError, match=r"cannot take this run.*sqlite:///mlflow\.db"):
            train(tmp_path / "run", hooks=[steps.append, "mlflow"])
        assert not steps


def test_a_hook_that_fails_at_the_end_does_not_cost_the_checkpoint(tmp_path):
    class Failing(towers.Hook):
        def end(self):
            raise ConnectionError

    with pytest.raises(ConnectionError):
        train(tmp_path, hooks=Failing)
    assert newest_checkpoint(tmp_path)


def test_its_telemetry_is_off():
    asking = "import towers.training.hooks.mlflow, mlflow.telemetry as t; "
    asking += "print(t.get_telemetry_client())"
    # In CI and under pytest, MLflow would turn it off by itself. So no variables, and no network.
    command = ["unshare", "-rn", sys.executable, "-c", asking]
    answer = subprocess.check_output(command, env={"PATH": os.environ["PATH"]}, text=True)
    assert answer == "None\n"
