"""The time and memory that reading a COCO file takes, as its annotations grow in number.

python benchmarks/annotations.py [COUNT ...]
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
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


def measure(count: int) -> tuple[float, float]:
    """The CPU seconds and the peak megabytes of `towers data`."""
    with tempfile.TemporaryDirectory() as folder:
        # In a process of its own, or its memory would count as that of the command.
        subprocess.run([sys.executable, __file__, "--write", folder, str(count)], check=True)
        command = [sys.executable, "-m", "towers", "data", "--data_dir", folder]
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit("towers data failed.")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


if __name__ == "__main__":
    if sys.argv[1:2] == ["--write"]:
        write_coco(Path(sys.argv[2]), int(sys.argv[3]))
    else:
        for count in map(int, sys.argv[1:] or (10_000, 30_000, 100_000)):
            print(
                "{:>7,} annotations: {:5.1f} CPU seconds, {:4.0f} MB".format(count, *measure(count))
            )
