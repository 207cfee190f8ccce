"""Joining the test records of several folds, and how sure a pooled figure is."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from towers.data.rows import concatenated
from towers.inference.evaluator import Evaluation
from towers.tasks.base import Metrics

_RESAMPLES = 1000


def pool(
    evaluations: Sequence[Evaluation], calibrations: Sequence[Metrics]
) -> tuple[Evaluation, Metrics]:
    """Each sample keeps its own fold's calibration: fitted numbers become one value a sample."""
    sizes = [len(evaluation.records["index"]) for evaluation in evaluations]
    first = evaluations[0]
    records = concatenated(e.records for e in evaluations)
    means = {k: float(np.average([e.means[k] for e in evaluations], 0, sizes)) for k in first.means}
    calibration: Metrics = {}
    for name in set.intersection(*map(set, calibrations)):
        values = [each[name] for each in calibrations]
        if isinstance(values[0], str):
            calibration[name] = "; ".join(dict.fromkeys(values))
        else:
            calibration[name] = np.repeat(values, sizes, axis=0)
    totals = concatenated(e.totals for e in evaluations)
    return Evaluation(records, means, {}, totals), calibration


def bootstrap_interval(
    figure: Callable[[np.ndarray], float | None], groups: Sequence[str], seed: int
) -> tuple[float, float] | None:
    """A 95% interval. Whole groups are drawn, since pictures of one part are not independent."""
    _, numbers = np.unique(groups, return_inverse=True)
    rng, count, rows = np.random.default_rng(seed), numbers.max() + 1, np.arange(len(groups))
    draws = (np.bincount(rng.integers(0, count, count), minlength=count) for _ in range(_RESAMPLES))
    values = [figure(np.repeat(rows, times[numbers])) for times in draws]
    if not (defined := [value for value in values if value is not None]):
        return None
    low, high = np.percentile(defined, [2.5, 97.5])
    return float(low), float(high)
