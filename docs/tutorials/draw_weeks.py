"""Stands in for a line and its engineer in the tutorial on a second week.

python docs/tutorials/draw_weeks.py            draws the pictures
python docs/tutorials/draw_weeks.py FOLDER     corrects the LabelMe files there
"""

import json
import sys
from pathlib import Path

import cv2
import numpy as np
from draw_parts import brushed_metal, defect_mask

DEPTHS = {"good": 0, "scratch": 28, "dent": 11}  # Dents are faint, so the first model misses some.
WEEK = ["good"] * 8 + ["scratch"] * 8 + ["dent"] * 16


def part(kind: str, seed: int) -> tuple[np.ndarray, np.ndarray]:
    mask = defect_mask(kind, rng := np.random.default_rng(seed))
    shadow = cv2.GaussianBlur(mask / 255, (0, 0), 0.7) * DEPTHS[kind]
    return (brushed_metal(rng) - shadow).clip(0, 255).astype(np.uint8), mask


def draw() -> None:
    folders = {
        "week2": WEEK,
        "line/good": ["good"] * 40,
        "audit/good": ["good"] * 20,
        "audit/scratch": ["scratch"] * 10,
        "audit/dent": ["dent"] * 20,
        "monday/good": ["good"] * 60,
        "camera": ["good", "scratch", "good"],
    }
    for number, (name, kinds) in enumerate(folders.items()):
        Path(name).mkdir(parents=True)
        for index, kind in enumerate(kinds):
            cv2.imwrite(f"{name}/{index:02}.png", part(kind, 100 * number + index)[0])


def correct(folder: Path) -> None:
    """Does what you would do in LabelMe: delete wrong shapes, and outline and name true defects."""
    for path in sorted(folder.glob("*.json")):
        document, kind = json.loads(path.read_text()), WEEK[int(path.stem)]
        mask = part(kind, int(path.stem))[1]
        outlines, _ = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
        if bool(outlines) != bool(document["shapes"]):
            print(f"{path.name}: {f'the model missed a {kind}' if outlines else 'a false alarm'}")
        document["shapes"] = [
            {"label": kind, "shape_type": "polygon", "points": outline[:, 0].tolist()}
            for outline in outlines
        ]
        path.write_text(json.dumps(document))


if __name__ == "__main__":
    correct(Path(sys.argv[1])) if sys.argv[1:] else draw()
