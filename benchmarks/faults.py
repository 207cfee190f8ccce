"""Kill training at random moments, and check that no run is lost or changed.

Each kill is a SIGKILL after a seeded random delay; every other one then waits until a checkpoint
is half written. A run that reaches its end must equal an undisturbed one bit for bit, and the
next run takes its place. Exits 1 otherwise.
"""

from __future__ import annotations

import argparse
import json
import random
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from tests import processes

SETTINGS = {"num_gpus": 2, "train_steps": 40, "steps_per_checkpoint": 2, "steps_per_log": 1}


def unmarked_files(folder: Path) -> set[Path]:
    """Those of a checkpoint that has no marker yet."""
    files = set(folder.glob("checkpoints/ckpt-*"))
    newest = processes.newest_checkpoint(folder)
    return {path for path in files if int(path.name[5:].partition(".")[0]) > newest}


def attempt(folder: Path, delay: float | None, in_checkpoint: bool) -> tuple[bool, list[str]]:
    """Train, and kill after `delay` if there is one. Returns whether it did, and the problems."""
    saved, left_over = processes.newest_checkpoint(folder), unmarked_files(folder)
    with processes.Trainer(model_dir=folder, **SETTINGS) as trainer:
        if delay is not None:
            due = time.monotonic() + delay
            trainer.wait_until(lambda: time.monotonic() > due)
            if in_checkpoint:
                trainer.wait_until(lambda: unmarked_files(folder) - left_over, every=0.0002)
            trainer.kill()
        status, messages = trainer.exit_status(), trainer.messages
    lost = processes.newest_checkpoint(folder) < saved or (saved and "Starting a run" in messages)
    failed = status not in (0, -9) or "is damaged" in messages
    return status == -9, [f"{folder.name} was lost:\n{messages}"] if lost or failed else []


def torment(root: Path, kills: int, seed: int) -> dict[str, Any]:
    processes.train(model_dir=root / "undisturbed", **SETTINGS)
    started = time.monotonic()  # Only now, since the first process also waits for the imports.
    processes.train(model_dir=root / "timed", **SETTINGS)
    duration = time.monotonic() - started

    rng, done, torn, runs, problems = random.Random(seed), 0, 0, 0, []
    killed = True
    while (killed or done < kills) and not problems:
        folder = root / f"run-{runs + 1}"
        delay = rng.uniform(0, 0.6) * duration if done < kills else None
        left_over = unmarked_files(folder)
        killed, problems = attempt(folder, delay, in_checkpoint=done % 2 == 0)
        if killed:
            done += 1
            torn += bool(unmarked_files(folder) - left_over)
            print(f"Kill {done} of {kills}, in {folder.name}.", file=sys.stderr)
        elif not problems:
            runs += 1
            if changed := processes.differences(folder, root / "undisturbed"):
                problems = [f"{folder.name} differs in {', '.join(changed)}."]
    return {"kills": done, "in_mid_checkpoint": torn, "runs": runs, "problems": problems}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", action="store_true")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        result = torment(Path(root), flags.kills, flags.seed)
    text = "{kills} kills, {in_mid_checkpoint} in mid-checkpoint, over {runs} runs: "
    verdict = "\n".join(result["problems"]) or "none lost or changed."
    print(json.dumps(result) if flags.json else text.format(**result) + verdict)
    return 1 if result["problems"] else 0


if __name__ == "__main__":
    sys.exit(main())
