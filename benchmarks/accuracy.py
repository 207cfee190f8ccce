"""The accuracy of the pretrained detector on public data, with default settings.

    python benchmarks/accuracy.py DATA RUNS [--seeds 1 2 3] [--only tile screw ...] [--pretrained X]

DATA holds the archives and the two CSV files that docs/defect-models.md names. The pictures are
unpacked into RUNS, where the runs are kept too, so a second call goes on where the first stopped.
"""

from __future__ import annotations

import argparse
import csv
import functools
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import towers
from benchmarks.timing import medians_in_turns
from tests import serving_kit
from towers.config.resolution import stored_job
from towers.data.source import KIND_NAME
from towers.inference.scored_data import data_to_score
from towers.inference.scoring import scored
from towers.tasks.scores import ranking_figures

_KNOWN = 10  # Defects of the kind that is trained on: the first by name.
_SHOWN = (
    "average_precision",
    "auroc",
    "misses",
    "false_alarms",
    "unusable",
    "kind_accuracy",
    "pixel_auroc",
)

Rows = Iterator[tuple[str, dict[str, Any]]]


class Bench:
    def __init__(self, data: Path, runs: Path, seed: int, pretrained: str) -> None:
        self.data, self.runs, self.seed = data, runs, seed
        self.settings: dict[str, Any] = {"pretrained": pretrained, "seed": seed}

    def unpacked(self, name: str) -> Path:
        if not (folder := self.runs / "data" / name).exists():
            shutil.unpack_archive(self.data / f"{name}.zip", folder)
        return folder / name if (folder / name).is_dir() else folder

    def trained(self, name: str, data: Path, model: str = "segdecnet") -> dict[str, Any]:
        """Trains, and returns the test figures. A run that was there already shows no real time."""
        run, start = self.runs / f"{name}-{self.seed}", time.perf_counter()
        towers.train(model, data, model_dir=run, **self.settings)
        minutes = (time.perf_counter() - start) / 60
        job = stored_job(run, None, {})
        with scored(job, *data_to_score(job, None, "test")) as result:
            return result.figures | {"minutes": minutes, "records": result.evaluation.records}

    def listed(self, name: str, good: int | None = None, kind: str = "") -> Path:
        """An MVTec set as a CSV, with `good` parts drawn by the seed, and defects of one `kind`."""
        root, rows = self.unpacked(name), [("image", "mask", "label", "kind", "split")]
        train = sorted((root / "train" / "good").iterdir())
        for index in sorted(np.random.RandomState(self.seed).permutation(len(train))[:good]):
            rows.append((f"train/good/{train[index].name}", "", "good", "", "train"))
        for folder in sorted((root / "test").iterdir()):
            for number, image in enumerate(sorted(folder.iterdir())):
                mask = f"ground_truth/{folder.name}/{image.stem}_mask.png"
                marks = ("", "good", "") if folder.name == "good" else (mask, "defect", folder.name)
                split = "train" if folder.name == kind and number < _KNOWN else "test"
                rows.append((f"test/{folder.name}/{image.name}", *marks, split))
        # Beside the set, where no reader takes it for a list that belongs to the set.
        path = root.parent / f"{good or kind}-{self.seed}.csv"
        with open(path, "w", newline="") as file:
            paths = ((f"{name}/{x}" if "/" in x else x for x in row) for row in rows)
            csv.writer(file).writerows(paths)
        return path


def tile(bench: Bench) -> Rows:
    table = shutil.copy(bench.data / "magnetic_tile-tiles.csv", bench.unpacked("magnetic_tile"))
    yield "magnetic tile", bench.trained("tile", Path(table))


def screw(bench: Bench) -> Rows:
    yield "screw, good parts", bench.trained("screw", bench.unpacked("screw"))


def patchcore(bench: Bench) -> Rows:
    yield "screw, PatchCore", bench.trained("patchcore", bench.unpacked("screw"), "patchcore")


def few(bench: Bench) -> Rows:
    for name, count in (("screw", 16), ("bottle", 4)):
        figures = bench.trained(f"{name}-from-{count}", bench.listed(name, good=count))
        yield f"{name}, {count} good parts", figures


def kinds(bench: Bench) -> Rows:
    alone = bench.trained("screw", bench.unpacked("screw"))["records"]
    for kind in sorted(path.name for path in (bench.unpacked("screw") / "ground_truth").iterdir()):
        figures = bench.trained(f"screw-{kind}", bench.listed("screw", kind=kind))
        aurocs = {
            "that kind": _auroc(figures["records"], kind, True),
            "other kinds": _auroc(figures["records"], kind, False),
            "other kinds by good parts alone": _auroc(alone, kind, False),
        }
        yield f"screw, {_KNOWN} of {kind}", figures | {"more": aurocs}


def kolektor(bench: Bench) -> Rows:
    start, folds = time.perf_counter(), bench.data / "KolektorSDD-folds.csv"
    run, data = bench.runs / f"kolektor-{bench.seed}", bench.unpacked("KolektorSDD")
    figures = towers.crossval("segdecnet", data, folds_file=folds, model_dir=run, **bench.settings)
    yield "KolektorSDD, three folds", figures | {"minutes": (time.perf_counter() - start) / 60}


def bottle(bench: Bench) -> Rows:
    yield "bottle, good parts", bench.trained("bottle", bench.unpacked("bottle"))


def frame(bench: Bench) -> Rows:
    """Through `towers.load`, in turns. The weights are random, which changes no time."""
    picture = np.asarray(serving_kit.picture(0, (1263, 500)).convert("L"))
    data = {"image": np.stack([picture + n for n in range(10)]), "label": np.arange(10) % 2}
    nets = {
        "one head on ResNet-18": {"pretrained": "unread", "resnet": "18x64"},
        "ResNet-18": {"pretrained": "timm/resnet18.a1_in1k"},
        bench.settings["pretrained"]: {"pretrained": bench.settings["pretrained"]},
    }
    with tempfile.TemporaryDirectory() as folder:
        runs = (
            serving_kit.drawn_run(
                f"{folder}/{n}", "segdecnet", data, set=net, scale=0.5, threshold=2.0
            )
            for n, net in enumerate(nets.values())
        )
        sides = [functools.partial(towers.load(run).predict, [picture]) for run in runs]
    medians_in_turns(sides, 3)
    for name, seconds in zip(nets, medians_in_turns(sides, 20), strict=True):
        yield f"a frame, {name}", {"more": {"milliseconds": 1000 * seconds}}


def _auroc(records: dict[str, np.ndarray], kind: str, is_that_kind: bool) -> float:
    among = (records["label"] == 0) | ((records[KIND_NAME] == kind) == is_that_kind)
    return float(ranking_figures(records["label"][among], records["score"][among])["auroc"])


def main() -> None:
    each = tile, screw, patchcore, few, kinds, kolektor, bottle, frame
    works = {work.__name__: work for work in each}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("runs", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=(1, 2, 3))
    parser.add_argument("--only", nargs="+", choices=works, default=list(works))
    parser.add_argument("--pretrained", default="auto")
    flags = parser.parse_args()
    print("| work | seed | figures |\n| --- | --- | --- |")
    for seed in flags.seeds:
        bench = Bench(flags.data, flags.runs, seed, flags.pretrained)
        for name, figures in (row for work in flags.only for row in works[work](bench)):
            shown = {key: figures.get(key) for key in (*_SHOWN, "minutes")} | figures.get(
                "more", {}
            )
            cells = (f"{key} {value:.4g}" for key, value in shown.items() if value is not None)
            print(f"| {name} | {seed} | {', '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
