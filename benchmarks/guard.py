"""Spoils a defect run's good test pictures with each fault of a camera, and counts those that its
export still calls good. Also gives the share of a frame's time that the guard takes.

    python benchmarks/guard.py RUN [--pictures 20]
"""

from __future__ import annotations

import argparse
import functools
import tempfile
import timeit
from collections.abc import Sequence
from pathlib import Path
from unittest import mock

import numpy as np
from camera_faults import FAULTS, HARMLESS, changed

import towers
from towers.config.resolution import stored_job
from towers.data.io.images import encode_png
from towers.exporting.saved_model import LoadedModel
from towers.inference.scored_data import data_to_score
from towers.tasks.defect.guard.limits import Limits


def judged(model: LoadedModel, frames: Sequence[np.ndarray]) -> tuple[int, int]:
    """How many are usable, and how many are called good."""
    files = (np.array([encode_png(frame)], object) for frame in frames)
    answers = [model.run("serving_default", {"image_bytes": file}) for file in files]
    return sum(bool(a["usable"][0]) for a in answers), sum(not a["verdict"][0] for a in answers)


def exported(run: str) -> LoadedModel:
    with tempfile.TemporaryDirectory() as folder:
        return LoadedModel(Path(towers.export(run, folder, force=True)["path"]))


def seconds(models: Sequence[LoadedModel], image: np.ndarray) -> np.ndarray:
    """The median of each, taken in turns."""
    calls = [functools.partial(model.run, "tensor", {"image": image}) for model in models]
    times = [[timeit.timeit(call, number=1) for call in calls] for _ in range(100)]
    return np.asarray(np.median(times, axis=0))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("--pictures", type=int, default=20, help="that each fault is tried on")
    flags = parser.parse_args()
    job = stored_job(flags.run, None, {"device": "cpu"})
    test = data_to_score(job, None, "test")[2]
    good = [test.get(index)["image"] for index in np.flatnonzero(test.labels == 0).tolist()]
    picks = np.random.default_rng(0).permutation(len(good))[: flags.pictures].tolist()
    model = exported(flags.run)
    print(
        f"{flags.run}: {len(good) - judged(model, good)[0]} of {len(good)} good pictures unusable"
    )
    for name, change in (FAULTS | HARMLESS).items() if picks else ():
        usable, passed = judged(model, [changed(good[index], change, index) for index in picks])
        print(f"  {name}: {usable} of {len(picks)} usable, {passed} called good", flush=True)

    with mock.patch.object(Limits, "causes", lambda _, images, sizes, sites: sizes[:, 0] * 0):
        unguarded = exported(flags.run)
    whole, bare = seconds([model, unguarded], job.loader(test).take(np.array([0]))["image"]) * 1e3
    print(f"  a frame takes {whole:.1f} ms, and {bare:.1f} unguarded: {1 - bare / whole:.1%} less")


if __name__ == "__main__":
    main()
