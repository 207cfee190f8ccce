"""The hosts and GPUs of a Slurm step, so that `srun towers train` needs no TF_CONFIG."""

from __future__ import annotations

import os
import zlib

import tensorflow as tf

from towers.errors import UserError
from towers.internals.tensorflow_names import expand_tasks_per_node

_PORTS = range(20000, 30000)  # Below those that Linux hands out by itself.
_BINDING_GPUS = ("SLURM_GPUS_PER_TASK", "SLURM_NTASKS_PER_GPU")


def step_hosts() -> tuple[tuple[str, ...], int]:
    """Every task's address, and this task's place among them. None outside a step."""
    variables = os.environ
    if _is_alone():
        return (), 0
    # Jobs that share a node must not share a port.
    step = f"{variables.get('SLURM_JOB_ID')}.{variables.get('SLURM_STEP_ID')}"
    port = _PORTS[zlib.crc32(step.encode()) % len(_PORTS)]
    try:
        # Slurm hands out the GPUs. The resolver only lists as many tasks as it is told of GPUs.
        resolver = tf.distribute.cluster_resolver.SlurmClusterResolver(
            port_base=port,
            gpus_per_node=int(variables["SLURM_STEP_NUM_TASKS"]),
            gpus_per_task=1,
            auto_set_gpu=False,
        )
        addresses = tuple(resolver.cluster_spec().job_tasks("worker"))
        # Its own answer follows the rank, but it sorts node10 before node9, and Slurm does not.
        own = f"{variables.get('SLURMD_NODENAME')}:{port + int(variables.get('SLURM_LOCALID', 0))}"
        return addresses, addresses.index(own if own in addresses else addresses[resolver.task_id])
    except (RuntimeError, ValueError, TypeError) as error:
        raise UserError(
            f"Slurm's variables describe no cluster ({error}). Set TF_CONFIG, or set it to {{}} "
            "to train on this task alone."
        ) from None


def share_of_gpus(seen: int, towers: int) -> range:
    """This task's, among those that it sees. By default Slurm shows a node's GPUs to all tasks."""
    variables = os.environ
    if _is_alone() or any(name in variables for name in _BINDING_GPUS):
        return range(seen)
    tasks_on_nodes = expand_tasks_per_node(variables["SLURM_STEP_TASKS_PER_NODE"])
    tasks, place = tasks_on_nodes[int(variables["SLURM_NODEID"])], int(variables["SLURM_LOCALID"])
    if (share := seen // tasks) >= towers:
        return range(place * share, (place + 1) * share)
    # --gpu-bind, or a script that sets CUDA_VISIBLE_DEVICES, has left it just its part.
    if seen * tasks <= int(variables.get("SLURM_GPUS_ON_NODE", 0)):
        return range(seen)
    raise UserError(
        f"The {tasks} Slurm tasks on this node need {tasks * towers} GPUs, and share {seen}. Give "
        f"srun --gpus-per-task={towers}, or --ntasks-per-gpu if they are meant to share."
    )


def _is_alone() -> bool:
    return os.environ.get("SLURM_STEP_NUM_TASKS", "1") == "1" or _was_typed_into_a_task()


def _was_typed_into_a_task() -> bool:
    """After `srun -n 4 --pty bash`, only one task has a terminal, and the other shells have ended.

    The variable alone does not tell, since a further srun from that shell hands it to its tasks.
    Those have no terminal. And only an interactive shell gives each command a process group.
    """
    if "SLURM_PTY_PORT" not in os.environ or os.getpgrp() == os.getsid(0):
        return False
    try:
        os.close(os.open(os.ctermid(), os.O_RDONLY))
    except OSError:
        return False
    return True
