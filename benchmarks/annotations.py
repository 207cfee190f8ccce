"""The time and memory that checking a data set takes, as it grows.

python benchmarks/annotations.py [--layout coco|yolo|folders] [COUNT ...]

COUNT is that of the polygons for COCO, and else that of the images.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np

_PER_IMAGE, _SIDE = 10, 128


def write_coco(folder: Path, count: int) -> None:
    rng, images, annotations = np.random.default_rng(0), [], []
    angles = np.linspace(0, 2 * np.pi, 12, endpoint=False)
    outline = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    for number in range(count // _PER_IMAGE):
        name = f"{number:06}.jpg"
        cv2.imwrite(str(folder / name), rng.integers(100, 140, (_SIDE, _SIDE), np.uint8))
        images.append({"id": number, "file_name": name, "height": _SIDE, "width": _SIDE})
        for _ in range(_PER_IMAGE):
            points = rng.uniform(10, _SIDE - 10, 2) + outline * rng.uniform(2, 9, (12, 1))
            polygon = points.round(2).ravel().tolist()
            annotations.append({"image_id": number, "category_id": 1, "segmentation": [polygon]})
    categories = [{"id": 1, "name": "pit"}]
    document = {"images": images, "annotations": annotations, "categories": categories}
    (folder / "annotations.json").write_text(json.dumps(document))


def write_sorted(folder: Path, count: int, is_yolo: bool) -> None:
    """One image in ten is defective."""
    rng = np.random.default_rng(0)
    for name in ("images", "labels") if is_yolo else ("good", "defect"):
        (folder / name).mkdir()
    for number in range(count):
        is_bad = number % 10 == 0
        place = "images" if is_yolo else "defect" if is_bad else "good"
        image = rng.integers(100, 140, (_SIDE, _SIDE), np.uint8)
        cv2.imwrite(str(folder / place / f"{number:06}.jpg"), image)
        if is_yolo:
            (folder / f"labels/{number:06}.txt").write_text("0 .5 .5 .1 .1\n" * is_bad)


def measure(folder: str) -> tuple[float, float, float]:
    """The seconds, the CPU seconds and the peak megabytes of `towers data`."""
    command, start = [sys.executable, "-m", "towers", "data", "--data_dir", folder], time.time()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit("towers data failed.")
    return time.time() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layout", choices=("coco", "yolo", "folders"), default="coco")
    parser.add_argument("--write", metavar="FOLDER", help="only write the data")
    parser.add_argument("counts", nargs="*", type=int, default=(10_000, 30_000, 100_000))
    options = parser.parse_args()
    for count in options.counts:
        if options.write and options.layout == "coco":
            write_coco(Path(options.write), count)
        elif options.write:
            write_sorted(Path(options.write), count, options.layout == "yolo")
        else:
            with tempfile.TemporaryDirectory() as folder:
                # In a process of its own, or its memory would count as that of the command.
                flags = ["--layout", options.layout, "--write", folder, str(count)]
                subprocess.run([sys.executable, __file__, *flags], check=True)
                print(
                    "{:>7,}: {:5.1f} s, {:5.1f} CPU s, {:4.0f} MB".format(count, *measure(folder))
                )


if __name__ == "__main__":
    main()
