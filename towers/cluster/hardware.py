"""From settings to a placement on this machine, and on the cluster that it is part of."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from towers.cluster import gpus, slurm
from towers.cluster.server import started_server
from towers.config.settings import Settings
from towers.engine.devices import choose_device_type
from towers.engine.hosts import gather_bytes
from towers.engine.placement import Host, Placement
from towers.errors import UserError
from towers.internals import cpu
from towers.internals.allocator import keep_freed_memory
from towers.internals.console import log

_ROLES = ("chief", "master", "worker")  # In the order of the hosts; the first host writes.
_SECONDS_TO_COMPILE = 3600.0
_EXAMPLE = '{"cluster": {"chief": ["a:2222"], "worker": ["b:2222"]}, "task": {"type": "worker", '
_EXAMPLE += '"index": 0}}'


def local_placement(settings: Settings) -> Placement:
    keep_freed_memory()
    count, timeout = settings.num_gpus, settings.timeout
    _check_shards(settings.fixed_shards, count)
    may_use_gpus = settings.device != "cpu"
    if may_use_gpus and not tf.config.list_physical_devices("GPU") and (why := gpus.why_unusable()):
        log.warning(why)
    device_type = choose_device_type(settings.device, count)
    used = _take_gpus(count) if device_type == "gpu" else slice(0)
    if settings.precision == "bfloat16" and not supports_bfloat16(device_type, used):
        other = "float16" if device_type == "gpu" else "float32"
        raise UserError(
            "This hardware has no bfloat16 arithmetic, which takes a CPU with AVX512-BF16 or AMX, "
            f"or a GPU of compute capability 8.0. Pass --precision {other}."
        )
    if device_type == "cpu":
        reason = "No GPU found: running" if settings.device == "auto" else "Running"
        log.info(f"{reason} {count} tower{'s' * (count > 1)} on logical CPU devices.")
    else:
        generations = gpus.capabilities(used)
        gpus.refuse_too_old(generations)
        with_tf32 = settings.tf32 and any(each >= (8, 0) for each in generations)
        rounding = ", with TF32 products (--tf32 false turns them off)" * with_tf32
        log.info(f"Running on {count} GPU{'s' * (count > 1)}{rounding}.")
        if newer := gpus.without_kernels(generations):
            timeout = max(timeout, _SECONDS_TO_COMPILE)
            log.warning(
                f"This TensorFlow has no kernels for compute capability {', '.join(newer)}, so the "
                "driver compiles them first, which can take half an hour. This command waits up "
                f"to {timeout:.0f} s a step. Set CUDA_CACHE_MAXSIZE=4294967296 to keep the result."
            )
    shards = settings.fixed_shards
    if settings.shards and not shards and chosen_shards_apply(settings):
        # Each gets a device, since only devices have threads of their own.
        shards = count = settings.shards
        cut = f"{shards} shard{'s' * (shards > 1)}"
        log.info(f"The work runs as {cut} for any --num_gpus, which keeps every bit.")
    elif settings.shards and not shards:
        log.info("The run goes on without its shards, so its rounding changes.")
    if settings.fixed_shards and not cpu.sessions_set_threads():
        log.warning(
            "TensorFlow's threads were set up without towers, so --shards gives the same bits only "
            "on the same number of cores. Import towers first, and leave "
            "TF_OVERRIDE_GLOBAL_THREADPOOL unset."
        )
    return Placement(
        towers=count,
        device_type=device_type,
        mirrored=settings.placement == "mirrored",
        host=Host(timeout=timeout),
        shards=shards,
        shard_threads=(shards and settings.shard_threads) or 1,
        tf32=settings.tf32,
    )


def chosen_shards_apply(settings: Settings) -> bool:
    """Tells whether the shards that a model chooses can be used, and would leave nothing idle."""
    is_cpu = choose_device_type(settings.device, settings.num_gpus) == "cpu"
    return is_cpu and settings.accumulate == 1 and not settings.xla and len(cluster_hosts()[0]) < 2


def _take_gpus(towers: int) -> slice:
    """The towers' GPUs, among those that this process sees."""
    seen = len(tf.config.list_physical_devices("GPU"))
    share = slurm.share_of_gpus(seen, towers)
    if len(share) < seen:
        gpus.keep_to(slice(share.start, share.stop))
    return slice(share.start, share.start + towers)


def supports_bfloat16(device_type: str, used: slice = slice(None)) -> bool:
    if device_type == "gpu":
        return all(each >= (8, 0) for each in gpus.capabilities(used))
    return cpu.has_bfloat16()


def _check_shards(shards: int | None, towers: int, hosts: int = 1) -> None:
    if shards and towers * hosts > shards:
        where = f" ({towers} on each of {hosts} hosts)" * (hosts > 1)
        raise UserError(
            f"The run has {shards} shard{'s' * (shards > 1)}, too few for {towers * hosts} "
            f"towers{where}: each tower needs at least one. Use fewer towers, or start a new run "
            f"with --shards {towers * hosts} or more."
        )


def join_cluster(placement: Placement) -> Placement:
    """Start this host's server, if there are several hosts."""
    addresses, index = cluster_hosts()
    if len(addresses) < 2:
        return placement
    _check_shards(placement.shards, placement.towers, len(addresses))
    host = dataclasses.replace(
        placement.host,
        index=index,
        count=len(addresses),
        prefix=f"/job:worker/replica:0/task:{index}",
        leader="/job:worker/replica:0/task:0",
    )
    config = dataclasses.replace(placement, host=host).session_config()
    log.info(f"Host {index + 1} of {host.count}, at {addresses[index]}; waiting for the others.")
    server = started_server(addresses, index, config.SerializeToString(deterministic=True))
    return dataclasses.replace(placement, host=dataclasses.replace(host, target=server.target))


def cluster_hosts() -> tuple[tuple[str, ...], int]:
    """Those of TF_CONFIG or, if that is not set, the tasks of the Slurm step."""
    text = os.environ.get("TF_CONFIG", "")
    return parse_tf_config(text) if text.strip() else slurm.step_hosts()


def parse_tf_config(text: str) -> tuple[tuple[str, ...], int]:
    """Every host's address, and this host's place among them."""
    try:
        config = json.loads(text.strip() or "{}")
        cluster, task = config.get("cluster", {}), config.get("task", {})
        if not cluster:
            return (), 0
        if other := ({*cluster} - {"evaluator"} | {task["type"]}) - {*_ROLES}:
            raise UserError(
                f"TF_CONFIG has the role {other.pop()!r}, but training uses only chief and worker. "
                "Remove it; to evaluate meanwhile, run evaluate.py on the run's folder."
            )
        hosts = [(role, i, a) for role in _ROLES for i, a in enumerate(cluster.get(role, []))]
        addresses = tuple(address for _, _, address in hosts)
        if len(set(addresses)) < len(hosts) or not all(
            a.rpartition(":")[2].isdigit() for a in addresses
        ):
            raise ValueError("each host needs a host:port of its own")
        me = (task["type"], int(task.get("index", 0)))
        if me not in (places := [host[:2] for host in hosts]):
            raise ValueError(f"the cluster has no {me[0]} {me[1]}")
        return addresses, places.index(me)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"TF_CONFIG is not valid ({error}). It looks like {_EXAMPLE}") from None


def check_hosts_agree(placement: Placement, facts: Mapping[str, Any]) -> None:
    """Every host raises the same error, which lists what differs."""
    messages = gather_bytes(placement, json.dumps(facts, default=str).encode())
    chief, *others = map(json.loads, messages)
    differences = [
        f"  {key}: {chief.get(key)} on the chief, {other.get(key)} on host {index}"
        for index, other in enumerate(others, start=2)
        for key in {**chief, **other}
        if chief.get(key) != other.get(key)
    ]
    if differences:
        advice = "Give every host the same command, the same data and a shared --model_dir."
        if "SLURM_STEP_NUM_TASKS" in os.environ:
            advice += " To keep a Slurm step's tasks apart, as for a sweep, set TF_CONFIG='{}'."
        raise UserError("\n".join(["The hosts disagree:", *differences, advice]))
