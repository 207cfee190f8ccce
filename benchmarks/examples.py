"""Trains the examples that have a backbone on fold 0 of KolektorSDD, beside plain SegDecNet.

    python benchmarks/examples.py DATA RUNS [--only NAME ...]

DATA holds KolektorSDD.zip and KolektorSDD-folds.csv. All models use ResNet-18.
"""

from __future__ import annotations

import argparse
import dataclasses
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import towers
from tests.processes import ROOT, as_flags
from towers.data.layouts import open_dataset
from towers.data.source import NO_LABEL, Subset
from towers.data.splits.drawing import split_dataset

_FINE_TUNED = f"{ROOT}/examples/fine_tuned.py:FineTuned"
_MODELS = {
    "segdecnet": "segdecnet",
    "super_simple_net": f"{ROOT}/examples/super_simple_net.py:SuperSimpleNet",
    "fine_tuned": _FINE_TUNED,
    "five_segdecnet": "segdecnet",
    "five_mean_teacher": f"{ROOT}/examples/mean_teacher.py:MeanTeacher",
}
_LABELLED = {0: 40, 1: 5}  # Good and defective pictures, where most have no label.


def few_labels(dataset: towers.Dataset) -> towers.Dataset:
    train = Subset(dataset.train, range(len(dataset.train)))
    for label, count in _LABELLED.items():
        members = np.random.RandomState(0).permutation(np.flatnonzero(train.labels == label))
        train.labels[members[count:]] = NO_LABEL
    return dataclasses.replace(dataset, train=train)


def figures(name: str, data: Path, runs: Path) -> dict[str, Any]:
    whole, folds = open_dataset(data / "KolektorSDD.zip", "defect"), data / "KolektorSDD-folds.csv"
    dataset = split_dataset(whole, seed=0, val_fraction=0, folds_file=folds, fold=0)
    dataset = dataclasses.replace(dataset, manifest=None)
    dataset, start = few_labels(dataset) if "five" in name else dataset, time.perf_counter()
    towers.train(_MODELS[name], dataset, model_dir=runs / name, pretrained="timm/resnet18.a1_in1k")
    minutes, found = (time.perf_counter() - start) / 60, towers.evaluate(runs / name, dataset)
    shown = ("average_precision", "misses", "false_alarms", "unusable", "pixel_auroc")
    return {key: round(found[key], 4) for key in shown} | {"minutes": round(minutes, 1)}


def digests(data: Path, runs: Path) -> list[str]:
    """Of a short fine-tuning with shards: on one tower, on three, and killed and resumed on two."""

    def command(folder: str, towers: int) -> list[str]:
        run = {"model": _FINE_TUNED, "data_dir": data / "KolektorSDD.zip", "scale": 0.2}
        steps = {"train_steps": 25, "steps_per_eval": 25, "steps_per_checkpoint": 4}
        flags = as_flags(**run, **steps, shards=3, num_gpus=towers, model_dir=runs / folder)
        return [sys.executable, f"{ROOT}/train.py", *flags]

    with subprocess.Popen(command("killed", 3), stderr=subprocess.DEVNULL) as trainer:
        markers = runs / "killed" / "checkpoints"
        while trainer.poll() is None and not any(
            int(p.stem[5:]) >= 11 for p in markers.glob("*.json")
        ):
            time.sleep(0.05)
        trainer.kill()
    assert trainer.returncode == -signal.SIGKILL
    commands = command("one", 1), command("three", 3), command("killed", 2)
    logs = (
        subprocess.run(each, check=True, capture_output=True, text=True).stderr for each in commands
    )
    return [log.rpartition("(SHA-256): ")[2][:16] for log in logs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("runs", type=Path)
    parser.add_argument(
        "--only", nargs="+", default=(works := [*_MODELS, "digests"]), choices=works
    )
    flags = parser.parse_args()
    for name in flags.only:
        found = (
            digests(flags.data, flags.runs)
            if name == "digests"
            else figures(name, flags.data, flags.runs)
        )
        print(name, found, flush=True)


if __name__ == "__main__":
    main()
