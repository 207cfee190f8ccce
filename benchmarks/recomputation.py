"""The memory and the time of UNet's step on eight 512x512 images, with and without recomputation.

The activations' memory is the peak of a step, less what the process held before. It needs Linux.
"""

from __future__ import annotations

import multiprocessing
import re
import sys
import time
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))


def _megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def measure(recompute: bool) -> tuple[float, float]:
    import towers  # noqa: F401  It sets TensorFlow up.
    from tests.models.harness import plan_for, random_batch
    from towers.engine.sessions import TrainEngine
    from towers.internals.allocator import keep_freed_memory
    from towers.models.unet import UNet

    keep_freed_memory()
    batch = random_batch(8, (512, 512, 3))
    with TrainEngine(plan_for(UNet(recompute=recompute), batch), {}) as engine:
        before, seconds = _megabytes("VmRSS"), []
        for _ in range(3):
            start = time.perf_counter()
            engine.step(batch, 1e-3)
            seconds.append(time.perf_counter() - start)
    return _megabytes("VmHWM") - before, float(np.min(seconds))


if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        (plain, fast), (less, slow) = pool.map(measure, (False, True), 1)
    print(f"{plain:.0f} MB and {fast:.1f} s a step; recomputed, {less:.0f} MB and {slow:.1f} s")
    print(f"{1 - less / plain:.0%} less memory, and {slow / fast - 1:.0%} more time")
