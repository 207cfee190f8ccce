"""Several hosts: real processes on loopback."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest

from tests import processes
from tests.processes import BATCH_NORM, SEGDECNET, Trainer, cluster, differences, newest_checkpoint
from tests.tiny_models import BatchNormNet
from towers import UserError
from towers.cluster.hardware import cluster_hosts, parse_tf_config
from towers.data.feeding.loader import Loader
from towers.data.feeding.pipeline import TrainingBatches
from towers.engine.slicing import Slicing

LOST = "Another host died, never arrived, or kept this one waiting past --timeout"
# Adam would blow up the rounding in gradients that are nearly 0.
COMPARED = {"train_steps": 6, "steps_per_eval": 3, "steps_per_log": 1, "optimizer": "momentum"}
LONG = {"stage": "body", "train_steps": 80, "steps_per_checkpoint": 5, "optimizer": "momentum"}


def config(cluster, role="chief", index=0):
    task = {"type": role, "index": index}
    return json.dumps({"cluster": cluster, "task": task, "environment": "cloud"})


def test_the_chief_is_the_first_host_and_an_evaluator_is_none():
    roles = {"worker": ["b:2", "c:3"], "chief": ["a:1"], "evaluator": ["d:4"]}
    assert parse_tf_config(config(roles, "worker", 1)) == (("a:1", "b:2", "c:3"), 2)
    assert parse_tf_config(config({"worker": ["b:2", "c:3"]}, "worker")) == (("b:2", "c:3"), 0)
    assert parse_tf_config("") == parse_tf_config("{}") == ((), 0)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{cluster", "not valid"),
        ("[]", "not valid"),
        (config({"chief": ["a:1"], "ps": ["b:2"]}), "role 'ps'"),
        (config({"chief": ["a:1"], "worker": ["a:1"]}), "of its own"),
        (config({"chief": ["a"], "worker": ["b:2"]}), "host:port"),
        (config({"chief": ["a:1"], "worker": ["b:2"]}, "worker", 1), "no worker 1"),
    ],
)
def test_a_bad_tf_config_is_refused(text, message):
    with pytest.raises(UserError, match=message):
        parse_tf_config(text)


def test_a_host_reads_only_its_share_of_a_batch(monkeypatch):
    model = BatchNormNet()
    source, stage = model.read_data(None).train, model.stages()[0]
    loader, get, read = Loader(source, dict), source.get, []
    monkeypatch.setattr(source, "get", lambda index: read.append(index) or get(index))
    shares = []
    for hosts, host in ((1, 0), (2, 0), (2, 1)):
        TrainingBatches(loader, stage, Slicing(7, 2, 1, hosts, host), 0, (8, 8))(0)
        shares.append(sorted(read))
        read.clear()
    assert [len(share) for share in shares] == [7, 4, 3]
    assert sorted(shares[1] + shares[2]) == shares[0]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The folder of an undisturbed run; each is trained once."""
    folders = {}

    def train(**settings):
        if (key := repr(settings)) not in folders:
            folders[key] = tmp_path_factory.mktemp("undisturbed")
            processes.train(model_dir=folders[key], **settings)
        return folders[key]

    return train


def assert_within_rounding(model_dir, expected_dir):
    found, expected = map(processes.read_tensors, (model_dir, expected_dir))
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        # The rounding of a sum goes with its largest terms, also where they cancel.
        assert np.abs(found[name] - value).max() <= 1e-3 * np.abs(value).max(), name
    found, expected = map(processes.read_metrics, (model_dir, expected_dir))
    for line, other in zip(found, expected, strict=True):
        assert all(line.pop(name) == other.pop(name) for name in ("stage", "split"))
        assert line == pytest.approx(other, rel=1e-3, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "hosts", "towers", "placement"),
    [
        pytest.param(BATCH_NORM, 2, 2, "cpu", id="batch_norm-2x2"),
        pytest.param(BATCH_NORM, 3, 1, "cpu", id="batch_norm-3x1"),
        pytest.param(BATCH_NORM, 2, 2, "mirrored", id="batch_norm-2x2-mirrored"),
        pytest.param(SEGDECNET, 2, 2, "cpu", id="segdecnet-2x2"),
        pytest.param(SEGDECNET, 3, 1, "cpu", id="segdecnet-3x1"),
    ],
)
def test_hosts_train_and_validate_as_one_tower_does(
    tmp_path, trained, model, hosts, towers, placement
):
    # One view a sample, so that in `dec` the hosts cache unequal numbers of features.
    settings = {"model": model, "batch_size": 7, "views": 1, **COMPARED}
    chief, *workers = processes.train(
        hosts, model_dir=tmp_path, num_gpus=towers, placement=placement, **settings
    )
    assert_within_rounding(tmp_path, trained(**settings))
    for name, stage in chief["stages"].items():
        assert stage["validation"]["samples"] == 9
        assert all(each["stages"][name]["validation"] == stage["validation"] for each in workers)
        assert len(list((tmp_path / "tensorboard" / name).iterdir())) == 1  # Only the chief's.


@pytest.mark.slow
@pytest.mark.parametrize("placement", ["cpu", "mirrored"])
def test_what_users_plug_in_works_across_hosts(tmp_path, trained, placement):
    models = BATCH_NORM.rpartition(":")[0]
    settings = {"model": f"{models}:Plugged", "hook": f"{models}:SlowsTheChief", "train_steps": 4}
    processes.train(2, model_dir=tmp_path, num_gpus=2, placement=placement, **settings)
    assert_within_rounding(tmp_path, trained(**settings))


@pytest.mark.slow
def test_hosts_that_disagree_say_what_differs(tmp_path):
    """Through train.py itself, so that the interpreter also has to shut down."""
    with contextlib.ExitStack() as stack:
        hosts = []
        for tf_config, rate, size in zip(processes.tf_configs(2), (1, 2), (8, 12), strict=True):
            flags = processes.as_flags(model_dir=tmp_path, learning_rate=rate, set={"size": size})
            host = subprocess.Popen(
                [sys.executable, processes.ROOT / "train.py", *flags],
                env=os.environ | {"TF_CONFIG": tf_config},
                stderr=subprocess.PIPE,
                text=True,
            )
            hosts.append(stack.enter_context(host))
            stack.callback(host.kill)
        for host in hosts:
            messages = host.communicate(timeout=processes.PATIENCE)[1]
            assert host.returncode == 2, messages
            assert "learning_rate of body: 1.0 on the chief, 2.0 on host 2" in messages
            assert "data (fingerprint)" in messages
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("present", [0, 1], ids=["chief", "worker"])
def test_a_host_that_never_arrives_stops_the_other(tmp_path, present):
    with Trainer(processes.tf_configs(2)[present], model_dir=tmp_path, timeout=1) as alone:
        assert alone.exit_status() == 1
        assert f"{LOST} (1 s)" in alone.messages and "Traceback" not in alone.messages


@pytest.mark.slow
def test_a_port_in_use_is_named(tmp_path):
    tf_config = processes.tf_configs(2)[0]
    port = int(parse_tf_config(tf_config)[0][0].rpartition(":")[2])
    with socket.create_server(("127.0.0.1", port)), Trainer(tf_config, model_dir=tmp_path) as host:
        assert host.exit_status() == 2
        assert f"Cannot listen at 127.0.0.1:{port}" in host.messages


@pytest.mark.slow
@pytest.mark.parametrize(
    ("victim", "fault", "hosts_after"),
    [(1, signal.SIGKILL, 2), (0, signal.SIGKILL, 3), (1, signal.SIGSTOP, 1)],
    ids=["worker_killed", "chief_killed", "worker_frozen"],
)
def test_a_lost_host_stops_the_other_and_a_restart_resumes(
    tmp_path, trained, victim, fault, hosts_after
):
    with cluster(2, model_dir=tmp_path, timeout=8, **LONG) as hosts:
        survivor = hosts[1 - victim]
        assert survivor.wait_until(lambda: newest_checkpoint(tmp_path)), survivor.messages
        os.kill(hosts[victim].pid, fault)
        assert survivor.exit_status() == 1
        assert LOST in survivor.messages and "Traceback" not in survivor.messages
    with cluster(hosts_after, model_dir=tmp_path, **LONG) as hosts:
        assert all(host.summary() and "Resuming" in host.messages for host in hosts)
    assert_within_rounding(tmp_path, trained(**LONG))
    if hosts_after == 2:
        assert not differences(tmp_path, trained(hosts=2, **LONG))


@pytest.mark.slow
def test_sigterm_to_one_host_saves_and_stops_all(tmp_path, trained):
    with cluster(2, model_dir=tmp_path, **LONG) as (chief, worker):
        assert chief.wait_until(lambda: newest_checkpoint(tmp_path)), chief.messages
        os.kill(worker.pid, signal.SIGTERM)
        assert [chief.exit_status(), worker.exit_status()] == [143, 143]
        step = processes.read_tensors(tmp_path)["optimizer/body/updates"]
        for host in (chief, worker):
            assert f"Stopped by SIGTERM and saved at step {step} of body" in host.messages
    processes.train(2, model_dir=tmp_path, **LONG)
    assert not differences(tmp_path, trained(hosts=2, **LONG))


def slurm(nodes, tasks_a_node, rank, node, local_rank):
    names = ("STEP_NODELIST", "STEP_TASKS_PER_NODE", "PROCID", "LOCALID")
    values = (nodes, tasks_a_node, rank, local_rank)
    variables = {f"SLURM_{name}": str(value) for name, value in zip(names, values, strict=True)}
    return variables | {"SLURM_STEP_NUM_TASKS": "2", "SLURMD_NODENAME": node}


def test_a_slurm_task_finds_its_own_address_unless_tf_config_is_set(monkeypatch):
    monkeypatch.setattr(os, "environ", slurm("node[9-10]", "1(x2)", 0, "node9", 0))
    addresses, index = cluster_hosts()
    assert [each.partition(":")[0] for each in addresses] == ["node10", "node9"] and index == 1
    os.environ["SLURM_JOB_ID"] = "another"
    assert not set(cluster_hosts()[0]) & set(addresses)
    os.environ["SLURM_STEP_NUM_TASKS"] = "3"
    with pytest.raises(UserError, match="Slurm's variables describe no cluster"):
        cluster_hosts()
    os.environ["TF_CONFIG"] = "{}"
    assert cluster_hosts() == ((), 0)


@pytest.mark.slow
def test_two_slurm_tasks_with_shards_end_with_the_bits_of_one_host(tmp_path):
    settings = {"stage": "body", "shards": 3}
    with contextlib.ExitStack() as stack:
        steps = (slurm("127.0.0.1", 2, rank, "127.0.0.1", rank) for rank in range(2))
        tasks = [
            stack.enter_context(Trainer(variables=each, model_dir=tmp_path / "two", **settings))
            for each in steps
        ]
        digests = [task.summary()["stages"]["body"]["digest"] for task in tasks]
        assert "Host 2 of 2" in tasks[1].messages
    [alone] = processes.train(model_dir=tmp_path / "one", **settings)
    assert digests == [alone["stages"]["body"]["digest"]] * 2
