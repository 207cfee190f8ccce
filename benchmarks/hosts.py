"""Two hosts on a core each against one host on one core, at the same global batch. Needs Linux.

The model is four 3x3 convolutions of 256 channels with global batch norm. Run it on an idle
machine with two physical cores; it exits 1 if the speed-up is below 1.7.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import sys
import tempfile
from itertools import pairwise
from pathlib import Path

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from tests import processes

TARGET = 1.7
BATCH = 128
WARM_UP = 2
MODEL = {"size": 16, "width": 256, "depth": 4}


def images_per_second(cores: list[int], steps: int) -> float:
    """From the median step, by the times in the chief's log. The last step also evaluates."""
    total = WARM_UP + steps + 1
    settings = {"train_steps": total, "steps_per_eval": total, "steps_per_log": 1, "set": MODEL}
    with tempfile.TemporaryDirectory() as folder:
        processes.train(
            len(cores), cores=cores, model_dir=folder, stage="body", batch_size=BATCH, **settings
        )
        events = EventAccumulator(f"{folder}/tensorboard/body").Reload().Scalars("train/loss")
    times = [event.wall_time for event in events[WARM_UP - 1 : -1]]
    return BATCH / statistics.median(after - before for before, after in pairwise(times))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=9, help="timed, after a warm-up")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cores", type=int, nargs=2, default=sorted(os.sched_getaffinity(0))[:2])
    parser.add_argument("--json", action="store_true")
    flags = parser.parse_args()
    if len(set(flags.cores)) < 2:
        parser.error("this needs two cores")
    rounds = [
        [images_per_second(flags.cores[:hosts], flags.steps) for hosts in (1, 2)]
        for _ in range(flags.rounds)
    ]
    one, two = map(statistics.median, zip(*rounds, strict=True))
    result = {"one_host": one, "two_hosts": two, "speed_up": two / one, "target": TARGET}
    text = (
        "One host: {one_host:.1f} images/s. Two hosts: {two_hosts:.1f} images/s. "
        "Speed-up: {speed_up:.2f} (target {target})."
    )
    print(json.dumps(result) if flags.json else text.format(**result))
    return int(two / one < TARGET)


if __name__ == "__main__":
    sys.exit(main())
