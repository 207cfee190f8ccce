"""The cluster of a Slurm step, so that `srun towers train` needs no TF_CONFIG."""

from __future__ import annotations

import os
import zlib

import tensorflow as tf

from towers.errors import UserError

_PORTS = range(20000, 30000)  # Below those that Linux hands out by itself.


def step_hosts() -> tuple[tuple[str, ...], int]:
    """Every task's address, and this task's place among them. None outside a step."""
    variables = os.environ
    if variables.get("SLURM_STEP_NUM_TASKS", "1") == "1":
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
