"""Train by tiles on large made-up pictures with tiny defects, and look for each. Needs Linux.

Unknown flags go to `towers train`. Exits 1 if a defect of the new pictures is missed, or if a
command needs more than 4 GB.
"""

from __future__ import annotations

import argparse
import csv
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np

ROOT = Path(__file__).resolve().parent.parent
SIDE, DEPTH, MOST_GB = 6, 90, 4
Box = tuple[int, int, int, int]


def surface(
    rng: np.random.Generator, size: list[int], defects: int
) -> tuple[np.ndarray, list[Box]]:
    """Grey noise with dark squares."""
    image = (120 + 6 * rng.standard_normal(size, np.float32)).astype(np.uint8)
    corners = rng.integers(0, np.subtract(size, SIDE), (defects, 2)).tolist()
    for y, x in corners:
        image[y : y + SIDE, x : x + SIDE] = 120 - DEPTH
    return image, [(x, y, SIDE, SIDE) for y, x in corners]


def write_pictures(folder: Path, size: list[int], seed: int) -> dict[str, list[Box]]:
    """Ten good and ten defective pictures to learn from. Returns the defects of three new ones."""
    rng = np.random.default_rng(seed)
    for name in ("parts/good", "parts/defect", "parts/masks", "new"):
        (folder / name).mkdir(parents=True)
    for number in range(20):
        image, boxes = surface(rng, size, number % 2)
        cv2.imwrite(f"{folder}/parts/{'defect' if boxes else 'good'}/{number}.jpg", image)
        for x, y, width, height in boxes:
            mask = np.zeros(size, np.uint8)
            mask[y : y + height, x : x + width] = 255
            cv2.imwrite(f"{folder}/parts/masks/{number}.png", mask)
    truth = {}
    for defects in (0, 1, 24):
        image, truth[f"{defects}.jpg"] = surface(rng, size, defects)
        cv2.imwrite(f"{folder}/new/{defects}.jpg", image)
    return truth


def measured(*arguments: str) -> dict[str, float]:
    started, command = time.perf_counter(), [sys.executable, *arguments]
    with subprocess.Popen(command, cwd=ROOT, stdout=sys.stderr) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{' '.join(arguments)} failed.")
    return {
        "peak_gb": round(usage.ru_maxrss * 1024 / 1e9, 2),
        "seconds": round(time.perf_counter() - started),
        "cpu_seconds": round(usage.ru_utime + usage.ru_stime),
    }


def compared(table: Path, truth: dict[str, list[Box]]) -> dict[str, int]:
    """A defect is found if a region's box holds its middle."""
    with table.open(encoding="utf-8-sig", newline="") as file:
        regions = list(csv.DictReader(file))
    found, false = set(), 0
    for region in regions:
        name = Path(region["file"]).name
        left, top, width, height = (int(region[key]) for key in ("x", "y", "width", "height"))
        inside = {
            (name, x, y)
            for x, y, _, _ in truth[name]
            if left <= x + SIDE / 2 <= left + width and top <= y + SIDE / 2 <= top + height
        }
        found, false = found | inside, false + (not inside)
    return {"defects": sum(map(len, truth.values())), "found": len(found), "false_regions": false}


# The export is run as a client would run it, in a process that has only TensorFlow.
CLIENT = """
import sys, tensorflow as tf
model = tf.saved_model.load(sys.argv[1])
outputs = model.signatures["serving_default"](image_bytes=tf.io.read_file(sys.argv[2])[None])
with open(sys.argv[3], "w") as table:
    print("file,x,y,width,height", file=table)
    for n in range(int(outputs["region_count"][0])):
        box = (int(outputs[f"region_{key}"][0, n]) for key in ("x", "y", "width", "height"))
        print(sys.argv[2], *box, sep=",", file=table)
"""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--size", default="3648x5472", help="of the pictures, as HxW")
    parser.add_argument("--tile", default="256x256")
    parser.add_argument("--data_seed", type=int, default=0)
    flags, training = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as root:
        truth = write_pictures(Path(root), list(map(int, flags.size.split("x"))), flags.data_seed)
        run, towers = f"--model_dir={root}/run", ("-m", "towers")
        costs = {
            "train": measured(
                *towers, "train", run, f"--data_dir={root}/parts", f"--tile={flags.tile}", *training
            ),
            "predict": measured(*towers, "predict", run, f"{root}/new", f"--output_dir={root}/out"),
            "export": measured(*towers, "export", run, f"--export_dir={root}/export"),
            "saved_model": measured(
                "-c", CLIENT, f"{root}/export/1", f"{root}/new/24.jpg", f"{root}/exported.csv"
            ),
        }
        regions = {
            "predict": compared(Path(root, "out/defects.csv"), truth),
            "saved_model": compared(Path(root, "exported.csv"), {"24.jpg": truth["24.jpg"]}),
        }
    print(json.dumps({"costs": costs, "regions": regions}, indent=1))
    misses = any(each["found"] < each["defects"] for each in regions.values())
    return int(misses or any(each["peak_gb"] > MOST_GB for each in costs.values()))


if __name__ == "__main__":
    sys.exit(main())
