"""Errors of defect runs on their test split: at the stored threshold, at the one that today's rule
fits on their validation split, and at the best in hindsight.

    python benchmarks/thresholds.py RUN [RUN ...]
"""

from __future__ import annotations

import argparse

import numpy as np

from towers.config.resolution import stored_job
from towers.inference.scored_data import data_to_score
from towers.inference.scoring import scored
from towers.runs.job import Job
from towers.tasks.base import Arrays
from towers.tasks.scores import errors_at, flagged_in, rate_interval


def records_of(job: Job, split: str) -> tuple[Arrays, float]:
    with scored(job, *data_to_score(job, None, split)) as result:
        return result.evaluation.records, result.figures["threshold"]


def row(run: str, test: Arrays, stored: float, fitted: float) -> str:
    def errors(threshold: float) -> tuple[int, int]:
        found = errors_at(test["label"], flagged_in(test, threshold))
        return found["misses"], found["false_alarms"]

    good, defects = np.bincount(test["label"], minlength=2)
    best = min(sum(errors(cut)) for cut in [*np.unique(test["score"]).tolist(), 2])
    low, high = rate_interval(errors(fitted)[1], good)
    cells = (f"{cut:.3g}: {errors(cut)[0]} + {errors(cut)[1]}" for cut in (stored, fitted))
    return f"| {run} | {defects} + {good} | {' | '.join(cells)} | {best} | {low:.1%}-{high:.1%} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+")
    print("| run | defective + good | stored: misses + alarms | fitted | best | alarm rate |")
    for run in parser.parse_args().runs:
        job = stored_job(run, None, {})
        fitted = job.task.calibrate(records_of(job, "val")[0], None)["threshold"]
        print(row(run, *records_of(job, "test"), fitted), flush=True)


if __name__ == "__main__":
    main()
