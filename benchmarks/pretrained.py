"""The pretrained detector's speed: beside anomalib, and in each runtime. Run it on an idle machine.

    python benchmarks/pretrained.py peer SCREW WORK --anomalib PYTHON
    python benchmarks/pretrained.py precision BOTTLE WORK

The sets are unpacked folders of MVTec's. PYTHON belongs to an environment with anomalib[openvino].
"""

from __future__ import annotations

import argparse
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import cv2
import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import towers
from benchmarks.anomalib_peer import TUNED
from towers.tasks.scores import ranking_figures

_SIDE, _PATCHES = 256, 4000


def _seconds(*command: Any, **variables: str) -> float:
    start = time.perf_counter()
    subprocess.run(list(map(str, command)), check=True, env=os.environ | variables)
    return round(time.perf_counter() - start, 1)


def _frames(root: Path, run: Path, work: Path) -> None:
    """Times every way on all test pictures."""
    towers.export(run, work / "float32", format="onnx")
    ways = {
        "the run, in TensorFlow": towers.load(run),
        "ONNX Runtime": towers.load(work / "float32"),
        "OpenVINO": towers.load(work / "float32", runtime="openvino"),
    }
    try:
        print(*towers.export(run, work / "bfloat16", format="onnx", precision="bfloat16")["notes"])
        ways["OpenVINO, bfloat16"] = towers.load(work / "bfloat16")
    except towers.TrainingError as refusal:
        print(refusal)
    files, exact = sorted(root.glob("test/*/*")), None
    pictures = [cv2.imread(str(path), cv2.IMREAD_COLOR_RGB) for path in files]
    for name, way in ways.items():
        found, seconds = [], []
        for picture in pictures:
            start = time.perf_counter()
            found.append(way.predict([picture]))
            seconds.append(time.perf_counter() - start)
        scores, verdicts = (np.concatenate([x[key] for x in found]) for key in ("score", "verdict"))
        exact = verdicts if exact is None else exact
        auroc = ranking_figures(np.array([path.parent.name != "good" for path in files]), scores)[
            "auroc"
        ]
        changed = f"{np.sum(verdicts != exact)} of {len(files)} verdicts changed"
        print(f"{name}: {1000 * statistics.median(seconds):.1f} ms, AUROC {auroc:.4f}, {changed}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", choices=("peer", "precision"))
    parser.add_argument("root", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--anomalib", metavar="PYTHON")
    flags = parser.parse_args()
    train = [sys.executable, "-m", "towers", "train", f"--data_dir={flags.root}"]
    train.append(f"--model_dir={(run := flags.folder / 'run')}")
    if flags.work == "precision":
        print("training, s:", _seconds(*train, "--pretrained=auto"))
        return _frames(flags.root, run, flags.folder)
    alike = (
        "--pretrained=timm/resnet18.a1_in1k",
        f"--image_size={_SIDE}",
        f"--set=memory={_PATCHES}",
    )
    print("training, s:", _seconds(*train, "--model=patchcore", *alike), flush=True)
    script, given = (
        Path(__file__).with_name("anomalib_peer.py"),
        (flags.root, flags.folder, _SIDE, _PATCHES),
    )
    print("anomalib's, s:", _seconds(flags.anomalib, script, "train", *given, **TUNED), flush=True)
    _seconds(flags.anomalib, script, "frames", *given, **TUNED)
    return _frames(flags.root, run, flags.folder)


if __name__ == "__main__":
    main()
