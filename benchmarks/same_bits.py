"""Train with --shards on each arrangement of hardware. Exits 1 if any digests differ.

A digest is the SHA-256 of all weights and optimiser state at the end of a stage.
"""

from __future__ import annotations

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from tests import processes

SHARDS = 4
_NARROW = {"model": "segdecnet", "set": {"width": 8, "features": 64}, "image_size": "96x48"}
# A batch of 6 makes shards of 2, 2, 1 and 1 images. The data is each model's synthetic set.
MODELS: dict[str, dict[str, Any]] = {
    "segdecnet": _NARROW,
    "segdecnet_joint": _NARROW | {"stage": "joint"},
    "segdecnet_mixed": _NARROW | {"stage": "mixed"},
    "unet": {"model": "unet", "image_size": "32x32"},
    "resnet18": {"model": "resnet18", "image_size": "32x32"},
}
ARRANGEMENTS: dict[str, dict[str, Any]] = {
    "1 tower": {},
    "2 towers, mirrored": {"num_gpus": 2, "placement": "mirrored"},
    "3 towers, one core": {"num_gpus": 3, "core": min(os.sched_getaffinity(0))},
    "4 towers": {"num_gpus": 4},
    "2 hosts": {"hosts": 2},
    "killed on 3 towers, resumed on 2": {"num_gpus": 2, "killed_on": 3},
}


def digests(
    settings: dict[str, Any], hosts: int = 1, core: int | None = None, killed_on: int = 0
) -> dict[str, str]:
    if killed_on:
        early = settings | {"num_gpus": killed_on, "steps_per_checkpoint": 7}
        with processes.Trainer(**early) as trainer:
            trainer.wait_until(lambda: processes.newest_checkpoint(settings["model_dir"]) > 1)
            trainer.kill()
            if trainer.exit_status() == 0:
                raise RuntimeError("The run ended before it could be killed. Give more --steps.")
    summary = processes.train(hosts, cores=[core] * hosts, **settings)[0]
    return {name: stage["digest"] for name, stage in summary["stages"].items()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS), help=", ".join(MODELS))
    parser.add_argument("--steps", type=int, default=50)
    flags, agree = parser.parse_args(), True
    for model in flags.models:
        found = []
        for name, arrangement in ARRANGEMENTS.items():
            with tempfile.TemporaryDirectory() as folder:
                common = {"shards": SHARDS, "batch_size": 6, "model_dir": folder}
                common |= {"train_steps": flags.steps, "steps_per_eval": flags.steps}
                how = {k: v for k, v in arrangement.items() if k in ("hosts", "core", "killed_on")}
                hardware = {k: v for k, v in arrangement.items() if k not in how}
                found.append(digests(MODELS[model] | common | hardware, **how))
            short = {stage: digest[:16] for stage, digest in found[-1].items()}
            print(f"{model:<16} {name:<33} {json.dumps(short)}", flush=True)
        agree &= all(each == found[0] for each in found)
    print("All agree." if agree else "Some differ.")
    return 0 if agree else 1


if __name__ == "__main__":
    sys.exit(main())
