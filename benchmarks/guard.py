"""Spoils a defect run's good test pictures with each fault of a camera, and counts those that its
export still calls good. Also gives the share of a frame's time that the guard takes.

    python benchmarks/guard.py RUN [--pictures 20]
"""

from __future__ import annotations

import argparse
import statistics
import tempfile
import timeit
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from camera_faults import FAULTS, HARMLESS, changed

import towers
from towers.data.reading.images import encode_png
from towers.evaluation.guarding import finding_causes
from towers.exporting.saved_model import LoadedModel
from towers.runs.resolving import stored_job
from towers.runs.scored_data import data_to_score


def judged(model: LoadedModel, frames: Sequence[np.ndarray]) -> tuple[int, int]:
    """How many are usable, and how many are called good."""
    files = (np.array([encode_png(frame)], object) for frame in frames)
    answers = [model.run("serving_default", {"image_bytes": file}) for file in files]
    return sum(bool(a["usable"][0]) for a in answers), sum(not a["verdict"][0] for a in answers)


def seconds(work: Callable[[], object]) -> float:
    return statistics.median(timeit.repeat(work, number=1, repeat=31))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("--pictures", type=int, default=20, help="that each fault is tried on")
    flags = parser.parse_args()
    job = stored_job(flags.run, None, {"device": "cpu"})
    test = data_to_score(job, None, "test")[2]
    good = [test.get(index)["image"] for index in np.flatnonzero(test.labels == 0).tolist()]
    picks = np.random.default_rng(0).permutation(len(good))[: flags.pictures].tolist()
    with tempfile.TemporaryDirectory() as folder:
        model = LoadedModel(Path(towers.export(flags.run, folder, force=True)["path"]))
    print(
        f"{flags.run}: {len(good) - judged(model, good)[0]} of {len(good)} good pictures unusable"
    )
    for name, change in (FAULTS | HARMLESS).items() if picks else ():
        usable, passed = judged(model, [changed(good[index], change, index) for index in picks])
        print(f"  {name}: {usable} of {len(picks)} usable, {passed} called good", flush=True)

    assert job.limits
    image = job.loader(test).take(np.array([0]))["image"]
    with finding_causes(job.limits, job.roi, image[0]) as causes:
        guard = seconds(lambda: causes(image, [image.shape[1:3]]))
    whole = seconds(lambda: model.run("tensor", {"image": image}))
    print(f"  the guard takes {guard * 1e3:.2f} of {whole * 1e3:.1f} ms: {guard / whole:.1%}")


if __name__ == "__main__":
    main()
