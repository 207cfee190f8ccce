"""Draws pictures of brushed metal for the tutorials: python docs/tutorials/draw_parts.py

`parts/` gets good pictures, and scratched and dented ones with masks. `new_parts/` gets three more.
"""

import sys
from pathlib import Path

import cv2
import numpy as np

HEIGHT, WIDTH = 128, 192


def brushed_metal(rng: np.random.Generator) -> np.ndarray:
    streaks = cv2.blur(rng.normal(0, 40, (HEIGHT, WIDTH)), (41, 1))
    light = np.linspace(-1, 1, WIDTH) * rng.uniform(-20, 20) + rng.uniform(130, 180)
    return streaks + light + rng.normal(0, 2, (HEIGHT, WIDTH))


def defect_mask(kind: str, rng: np.random.Generator) -> np.ndarray:
    mask = np.zeros((HEIGHT, WIDTH), np.uint8)
    middle = rng.integers(24, (WIDTH - 24, HEIGHT - 24))
    if kind == "scratch":
        reach = rng.integers((-24, 12), (24, 22))
        cv2.line(mask, (middle - reach).tolist(), (middle + reach).tolist(), 255, 3)
    if kind == "dent":
        axes = rng.integers(5, 12, 2).tolist()
        cv2.ellipse(mask, middle.tolist(), axes, rng.uniform(0, 180), 0, 360, 255, -1)
    return mask


def draw(kind: str, path: Path, rng: np.random.Generator, mask_path: Path | None = None) -> None:
    mask = defect_mask(kind, rng)
    shadow = cv2.GaussianBlur(mask / 255, (0, 0), 0.7) * rng.uniform(35, 70)
    picture = (brushed_metal(rng) - shadow).clip(0, 255).astype(np.uint8)
    for target, pixels in ((path, picture), (mask_path, mask)):
        if target:
            target.parent.mkdir(parents=True, exist_ok=True)
            cv2.imwrite(str(target), pixels)


def main() -> None:
    parts, new_parts = Path("parts"), Path("new_parts")
    if parts.exists() or new_parts.exists():
        sys.exit("There is a parts/ or new_parts/ here already. Remove it, or use another folder.")
    rng = np.random.default_rng(0)
    for kind, count in (("good", 90), ("scratch", 30), ("dent", 30)):
        for name in (f"{kind}_{number:02}.png" for number in range(count)):
            draw(kind, parts / kind / name, rng, None if kind == "good" else parts / "masks" / name)
    for name, kind in zip("abc", ("good", "scratch", "dent"), strict=True):
        draw(kind, new_parts / f"{name}.png", rng)
    print(f"Drew 150 pictures into {parts}/, and 3 into {new_parts}/.")


if __name__ == "__main__":
    main()
