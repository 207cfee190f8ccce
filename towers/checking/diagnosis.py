"""Checks and times a machine through our own commands, each in a process that may crash."""

from __future__ import annotations

import json
import math
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from towers.cluster import gpus
from towers.config.model_classes import load_model_class
from towers.config.resolution import declared_stages
from towers.config.settings import Layer, merge_settings
from towers.engine.devices import choose_device_type
from towers.internals.console import log
from towers.internals.cpu import usable_cores
from towers.internals.versions import versions
from towers.runs import inputs

_PLACEMENTS = ("cpu", "mirrored")
_SECONDS_A_COMMAND = 7200
_LOG_LINES = 40


@dataclass(frozen=True)
class Trial:
    flags: dict[str, Any]
    command: str
    passed: bool
    result: dict[str, Any]  # What --json printed.
    log: str

    @property
    def largest_error(self) -> float | None:
        """Of a check that ran to its end. JSON has null for an error that is not finite."""
        errors = [e for each in self.result.get("comparisons", ()) for e in each["errors"].values()]
        return max((math.inf if error is None else error for error in errors), default=None)


@dataclass(frozen=True)
class Diagnosis:
    machine: dict[str, str]
    checks: list[Trial]
    timings: list[Trial]

    @property
    def passed(self) -> bool:
        return all(trial.passed for trial in (*self.checks, *self.timings))

    def as_dict(self) -> dict[str, Any]:
        checks = [
            {
                "placement": trial.flags["placement"],
                "towers": trial.flags["num_gpus"],
                "shards": trial.flags.get("shards"),
                "largest_error": trial.largest_error,
                "passed": trial.passed,
            }
            for trial in self.checks
        ]
        return {
            "passed": self.passed,
            "machine": self.machine,
            "checks": checks,
            "scaling": self._scaling(),
        }

    def summary(self) -> str:
        found = self.as_dict()
        return "\n\n".join(_table(found[name]) for name in ("checks", "scaling"))

    def as_markdown(self) -> str:
        parts = [
            f"# towergrad's diagnosis: {'passed' if self.passed else 'FAILED'}",
            self.summary(),
            "Every tower gets the same number of samples. Efficiency is a tower's speed as a share "
            "of the best speed of one tower alone. Where input_wait is more than a small share of "
            "the time, the speed is that of reading the data, not that of the towers.",
            "## The machine",
            _block("\n".join(f"{name}: {value}" for name, value in self.machine.items())),
            "## What was run",
        ]
        for trial in (*self.checks, *self.timings):
            failed = [each for each in trial.result.get("comparisons", ()) if not each["passed"]]
            details = (json.dumps(each, indent=1) for each in failed)
            parts.append(_block("\n".join([f"$ {trial.command}", trial.log, *details])))
        return "\n\n".join(parts) + "\n"

    def _scaling(self) -> list[dict[str, Any]]:
        rows = []
        for trial in self.timings:
            stage: dict[str, Any] = next(iter(trial.result.get("stages", {}).values()), {})
            rows.append(
                {"placement": trial.flags["placement"], "towers": trial.flags["num_gpus"]}
                | {name: stage.get(name) for name in ("images_per_second", "input_wait")}
            )
        alone = max(row["images_per_second"] or 0 for row in rows if row["towers"] == 1)
        for row in rows:
            speed = row["images_per_second"]
            row["efficiency"] = speed / row["towers"] / alone if speed and alone else None
        return rows


def diagnose(given: Layer, steps: int) -> Diagnosis:
    settings = merge_settings([given])
    model = load_model_class(settings.model)(**given.options)
    first = declared_stages(model)[0]
    if settings.data_dir:  # Bad data is refused once, instead of failing every command.
        reading = inputs.reading_of(model, settings, None)
        inputs.read_data(model, settings.data_dir, None, None, reading=reading)
    seen = len(tf.config.list_physical_devices("GPU")) * (settings.device != "cpu")
    most = given.run.get("num_gpus") or seen or 2
    flags = given.run | {"device": choose_device_type(settings.device, most), "num_gpus": most}
    flags["set"] = given.options
    in_float32 = {name: v for name, v in flags.items() if name not in ("precision", "tf32")}
    checks = [
        _run("check", own | {"placement": placement})
        for placement in _PLACEMENTS
        for own in (in_float32, flags | {"shards": most + 1})
    ]
    # The built-in models' synthetic data is small, which would time little but overheads.
    size = {} if settings.data_dir or ":" in settings.model else {"image_size": (256, 256)}
    timed = {"batch_size_per_gpu": first.batch_size} | size | flags
    timed |= {"stage": first.name, "train_steps": steps, "steps_per_eval": steps, "window": "none"}
    counts = sorted({min(2**power, most) for power in range(most.bit_length() + 1)})
    timings = [
        _run("train", timed | {"placement": placement, "num_gpus": count})
        for placement in _PLACEMENTS
        for count in counts
    ]
    return Diagnosis(_machine(), checks, timings)


def _run(command: str, flags: dict[str, Any]) -> Trial:
    words = [f"--{name}={_typed(value)}" for name, value in flags.items() if name != "set"]
    words += [f"--set={name}={_typed(value)}" for name, value in flags["set"].items()]
    log.info(shown := shlex.join(["towers", command, *words]))
    with tempfile.TemporaryDirectory() as folder:
        words += ["--json", *[f"--model_dir={folder}"] * (command == "train")]
        try:
            done = subprocess.run(
                [sys.executable, "-m", "towers", command, *words],
                capture_output=True,
                errors="replace",
                timeout=_SECONDS_A_COMMAND,
            )
        except subprocess.TimeoutExpired:
            return Trial(flags, shown, False, {}, f"No end after {_SECONDS_A_COMMAND} s.")
    lines = done.stderr.splitlines()[-_LOG_LINES:]
    if done.returncode and lines:
        log.warning(next((line for line in lines if line.startswith("Error: ")), lines[-1]))
    text = "\n".join([*lines, f"Exit status {done.returncode}."])
    return Trial(flags, shown, done.returncode == 0, json.loads(done.stdout or "{}"), text)


def _machine() -> dict[str, str]:
    built = tf.sysconfig.get_build_info()
    facts = versions() | {"system": platform.platform(), "cores": str(usable_cores())}
    facts |= {name: str(value) for name, value in built.items() if name.startswith("cud")}
    for number, gpu in enumerate(found := tf.config.list_physical_devices("GPU")):
        facts[f"GPU {number}"] = str(tf.config.experimental.get_device_details(gpu))
    if not found:
        facts["GPUs"] = gpus.why_unusable() or "none; logical CPU devices share the same cores"
    if shutil.which("nvidia-smi"):
        for words in (
            ["--query-gpu=name,driver_version,memory.total", "--format=csv"],
            ["topo", "-m"],
        ):
            done = subprocess.run(["nvidia-smi", *words], capture_output=True, errors="replace")
            facts[" ".join(["nvidia-smi", *words])] = f"\n{done.stdout}"
    return facts


def _typed(value: Any) -> str:
    return ",".join(map(str, value)) if isinstance(value, tuple | list) else str(value)


def _table(rows: list[Mapping[str, Any]]) -> str:
    def cell(value: Any) -> str:
        return "-" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)

    lines = [list(rows[0]), ["---"] * len(rows[0]), *(map(cell, row.values()) for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _block(text: str) -> str:
    return "\n".join(f"    {line}" for line in text.splitlines())
