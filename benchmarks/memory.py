"""Show that memory grows neither with the steps nor with the data. Needs Linux.

Exits 1 if it grows by 2% from the first fifth of the steps to their end, or by 10% with ten times
as many image files.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import cv2
import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from tests import processes

SETTINGS = {"stage": "body", "num_gpus": 2}


def peak_megabytes(folder: Path, files: int) -> float:
    """Of train.py, over one epoch of a folder of small images, with no image cache."""
    rng = np.random.default_rng(0)
    for index in range(files):
        path = folder / "data" / "abc"[index % 3] / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        cv2.imwrite(str(path), rng.integers(0, 256, (32, 32, 3), np.uint8))
    paths = {"data_dir": folder / "data", "model_dir": folder / "run"}
    flags = processes.as_flags(cache_gb=0, epochs=1, batch_size=64, **paths, **SETTINGS)
    command = [sys.executable, processes.ROOT / "train.py", *flags]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as trainer:
        _, status, usage = os.wait4(trainer.pid, 0)
    if status:
        sys.exit("Training failed.")
    return usage.ru_maxrss / 1024


def megabytes_by_step(folder: Path, steps: int) -> dict[int, float]:
    """Resident memory at each tenth of a run that also evaluates and saves."""
    # Imported late: a child's peak starts from its parent's size.
    import towers
    from tests.tiny_models import BatchNormNet
    from towers.training.hook import Step

    sizes, tenth = {}, steps // 10

    def measure(step: Step) -> None:
        if step.step % tenth == 0:
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            sizes[step.step] = pages * os.sysconf("SC_PAGE_SIZE") / 2**20

    often = dict.fromkeys(("steps_per_eval", "steps_per_checkpoint"), max(tenth // 5, 1))
    settings = {"model_dir": folder, "device": "cpu", "train_steps": steps, **often, **SETTINGS}
    towers.train(BatchNormNet, hooks=[measure], **settings)
    return sizes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5000)
    parser.add_argument("--files", type=int, default=3300, help="the smaller of the two counts")
    parser.add_argument("--json", action="store_true")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        peaks = {n: peak_megabytes(Path(root, str(n)), n) for n in (flags.files, 10 * flags.files)}
        sizes = megabytes_by_step(Path(root, "run"), flags.steps)
    (few, many), (_, settled, *_, last) = peaks.values(), sizes.values()
    growth = {"steps": last / settled - 1, "files": many / few - 1}
    if flags.json:
        print(json.dumps({"mib_by_step": sizes, "peak_mib_by_files": peaks, "growth": growth}))
    else:
        for step, size in sizes.items():
            print(f"step {step:>6}: {size:.1f} MiB")
        for files, peak in peaks.items():
            print(f"{files:>6} files: {peak:.1f} MiB at the peak")
        print("Growth: {steps:.1%} with the steps, {files:.1%} with the files.".format(**growth))
    return int(growth["steps"] >= 0.02 or growth["files"] >= 0.1)


if __name__ == "__main__":
    sys.exit(main())
