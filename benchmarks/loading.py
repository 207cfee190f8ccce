"""What a frame costs through `towers.load`, beside the bare SavedModel on the same frame.

python benchmarks/loading.py [--rounds 30]

The nets have their full width and random weights. The sides take turns. Run it on an idle machine.
"""

from __future__ import annotations

import argparse
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import towers
from benchmarks.timing import medians_in_turns
from tests import serving_kit as kit
from towers.exporting.saved_model import PICTURE, LoadedModel

FRAME = (1263, 500)
ON_RESNET = {"pretrained": "unread", "resnet": "18x64"}
WORKLOADS = {
    "segdecnet": ("segdecnet", {}),
    "segdecnet, pretrained": ("segdecnet", ON_RESNET),
    "patchcore": ("patchcore", ON_RESNET),
}


def measure(model: str, options: dict[str, str], folder: Path, rounds: int) -> dict[str, Any]:
    frame = np.asarray(kit.picture(0, FRAME).convert("L"))
    data = {"image": np.stack([frame] * 10), "label": np.arange(10) % 2}
    run = kit.drawn_run(folder / "run", model, data, set=options, scale=0.5, threshold=2.0)
    version = towers.export(run, folder / "export")["path"]
    saved = LoadedModel(Path(version))
    with towers.load(run) as of_run, towers.load(version) as of_export:
        sides = [
            lambda: saved.run(PICTURE, {"image": frame[None, ..., None]}),
            lambda: of_run.predict([frame]),
            lambda: of_export.predict([frame]),
        ]
        medians_in_turns(sides, 3)
        bare, *loaded = medians_in_turns(sides, rounds)
    ratios = (round(seconds / bare, 3) for seconds in loaded)
    return {"bare_ms": round(1000 * bare, 1), **dict(zip(("run", "export"), ratios, strict=True))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=30)
    rounds = parser.parse_args().rounds
    for name, workload in WORKLOADS.items():
        with tempfile.TemporaryDirectory() as folder:
            print(name, json.dumps(measure(*workload, Path(folder), rounds)), flush=True)


if __name__ == "__main__":
    main()
