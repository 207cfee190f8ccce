"""Slurm's variables are faked, as its manual for srun gives them."""

import os
import pty
import subprocess
import sys

import pytest

from tests.processes import PATIENCE, ROOT
from towers import UserError
from towers.cluster import slurm

STEP = {
    "SLURM_STEP_NUM_TASKS": "4",
    "SLURM_STEP_NODELIST": "a",
    "SLURMD_NODENAME": "a",
    "SLURM_STEP_TASKS_PER_NODE": "4",
    "SLURM_NODEID": "0",
    "SLURM_PROCID": "0",
    "SLURM_LOCALID": "0",
}


def share(monkeypatch, seen, towers, **variables):
    given = {f"SLURM_{name}": str(value) for name, value in variables.items()}
    monkeypatch.setattr(os, "environ", STEP | given)
    return list(slurm.share_of_gpus(seen, towers))


def test_each_task_of_a_node_takes_its_own_gpus(monkeypatch):
    shares = [share(monkeypatch, 8, 2, LOCALID=task) for task in range(4)]
    assert shares == [[0, 1], [2, 3], [4, 5], [6, 7]]
    uneven = {"STEP_TASKS_PER_NODE": "1(x2),2", "NODEID": 2, "LOCALID": 1}
    assert share(monkeypatch, 4, 1, **uneven) == [2, 3]


@pytest.mark.parametrize("binding", [{"GPUS_PER_TASK": 2}, {"GPUS_ON_NODE": 8}])
def test_a_task_keeps_the_gpus_that_are_bound_to_it(monkeypatch, binding):
    assert share(monkeypatch, 2, 2, LOCALID=3, **binding) == [0, 1]


def test_tasks_do_not_share_a_gpu_by_accident(monkeypatch):
    with pytest.raises(UserError, match="4 Slurm tasks on this node need 4 GPUs, and share 2"):
        share(monkeypatch, 2, 1, GPUS_ON_NODE=2)


@pytest.mark.slow
@pytest.mark.parametrize(("start", "hosts"), [("", "0"), ("setsid -w", "4")], ids=["typed", "srun"])
def test_a_command_that_is_typed_into_a_steps_shell_is_alone(start, hosts):
    """A further srun hands the shell's variables to its tasks, which have no terminal."""
    asking = "from towers.cluster.slurm import step_hosts; print(len(step_hosts()[0]))"
    shell = ["setsid", "-wc", "bash", "--norc", "-ic", f"{start} {sys.executable} -c '{asking}'; :"]
    ours, terminal = pty.openpty()
    variables = os.environ | STEP | {"SLURM_PTY_PORT": "1"}
    with open(ours), open(terminal) as keys:
        found = subprocess.check_output(
            shell, stdin=keys, stderr=keys, env=variables, cwd=ROOT, text=True, timeout=PATIENCE
        )
    assert found.strip() == hosts
