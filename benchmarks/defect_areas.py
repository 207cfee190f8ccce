"""Are the regions of made defects, of 100 to 10,000 px², right in number and in area?

python benchmarks/defect_areas.py FOLDER --pretrained timm/resnet18.a1_in1k

It draws parts into FOLDER, trains SegDecNet there with the flags that follow, and compares the
defects.csv of new parts with what was drawn.
"""

from __future__ import annotations

import csv
import json
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import cv2
import numpy as np

SIDE = 256
SIZES = (100, 300, 1000, 3000, 10_000)  # The edges of the classes that errors are given for.


def draw_shape(rng: np.random.Generator) -> np.ndarray:
    """An ellipse or a rectangle at any angle, up to four times as long as it is wide."""
    area, aspect = np.exp(rng.uniform(np.log([SIZES[0], 1]), np.log([SIZES[-1], 4])))
    y, x = np.mgrid[:SIDE, :SIDE] - rng.uniform(0, SIDE, (2, 1, 1))
    angle = rng.uniform(0, np.pi)
    along = (x * np.cos(angle) + y * np.sin(angle)) / np.sqrt(area * aspect)
    across = (y * np.cos(angle) - x * np.sin(angle)) / np.sqrt(area / aspect)
    if rng.random() < 0.5:
        return np.hypot(along, across) < np.pi**-0.5
    return np.maximum(abs(along), abs(across)) < 0.5


def draw_part(rng: np.random.Generator, defects: int) -> tuple[np.ndarray, list[np.ndarray]]:
    """A grainy surface under uneven light. Defects lie 12 pixels or more apart, and within it."""
    light = cv2.resize(rng.normal(0, 8, (3, 3)), (SIDE, SIDE), interpolation=cv2.INTER_CUBIC)
    image = rng.uniform(110, 160) + light + rng.normal(0, 7, (SIDE, SIDE))
    taken, shapes = np.pad(np.zeros((SIDE - 4,) * 2, np.uint8), 2, constant_values=1), []
    while len(shapes) < defects:
        if not taken[shape := draw_shape(rng)].any():
            image -= rng.uniform(35, 80) * shape
            taken |= cv2.dilate(shape.astype(np.uint8), np.ones((25, 25), np.uint8))
            shapes.append(shape)
    return image.clip(0, 255).astype(np.uint8), shapes


def save(path: Path, pixels: np.ndarray) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    cv2.imwrite(str(path), pixels)


def is_at(row: dict[str, str], shape: np.ndarray) -> bool:
    x, y, width, height = (int(row[name]) for name in ("x", "y", "width", "height"))
    return bool(shape[y + height // 2, x + width // 2])


def main(folder: Path, flags: list[str]) -> None:
    seed = int(flags[flags.index("--seed") + 1]) if "--seed" in flags else 0
    rng, drawn = np.random.default_rng(seed), {}
    for number in range(100):
        image, shapes = draw_part(rng, (0, 1, 0, 2, 0, 3)[number % 6])
        save(folder / "parts" / ("defect" if shapes else "good") / f"{number}.png", image)
        if shapes:
            mask = np.any(shapes, axis=0).astype(np.uint8) * 255
            save(folder / "parts" / "masks" / f"{number}.png", mask)
    for number in range(80):
        image, drawn[f"{number}.png"] = draw_part(rng, number % 4)
        save(folder / "new" / f"{number}.png", image)
    for command in (
        ["train", "--data_dir", folder / "parts", *flags],
        ["predict", folder / "new", "--output_dir", folder / "found"],
    ):
        words = [sys.executable, "-m", "towers", *command, "--model_dir", folder / "run"]
        subprocess.run(list(map(str, words)), check=True, stdout=sys.stderr)

    found, errors = defaultdict(list), defaultdict(list)
    with open(folder / "found" / "defects.csv", encoding="utf-8-sig") as file:
        for row in csv.DictReader(file):
            found[Path(row["file"]).name].append(row)
    for name, shapes in drawn.items():
        for shape in shapes:
            area = sum(int(row["area"]) for row in found[name] if is_at(row, shape))
            size = SIZES[int(np.searchsorted(SIZES[1:-1], shape.sum()))]
            errors[size].append(abs(area / int(shape.sum()) - 1))
    figures = {
        "images": len(drawn),
        "count_right": sum(len(found[name]) == len(shapes) for name, shapes in drawn.items()),
        "defects": sum(map(len, errors.values())),
        "area_within_30_percent": sum(error <= 0.3 for each in errors.values() for error in each),
        "worst_area_error_from_size": {s: round(max(errors[s]), 2) for s in sorted(errors)},
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
