"""Pictures of a small line: a textured part on a dark belt, and a model that finds dark spots."""

import cv2
import numpy as np
import tensorflow as tf

from tests import inspection_kit as kit

SIDE = 96


class DarkSpots(kit.Spots):
    """Like real models, it finds nothing in a frame without detail."""

    def predict(self, grey, batch):
        middle = grey[:, SIDE // 3 : -SIDE // 3, SIDE // 3 : -SIDE // 3]
        depth = tf.reduce_mean(middle, [1, 2], keepdims=True) - middle
        mask = tf.clip_by_value(tf.pad(2 * depth, [[0, 0], *[[SIDE // 3] * 2] * 2]), 0, 1)
        return {"score": tf.reduce_max(mask, [1, 2]), "mask": mask}


def part(seed, is_defect=False, side=SIDE):
    """Its picture and its mask."""
    rng, mask = np.random.default_rng(seed), np.zeros((side, side, 1), np.uint8)
    x, y = side // 2 + rng.integers(-2, 3, 2)
    image = cv2.circle(np.full((side, side), 50.0), (int(x), int(y)), side * 2 // 5, 150, -1)
    image += 40 * cv2.GaussianBlur(rng.normal(size=image.shape), (0, 0), 2)
    mask[y - 4 : y + 4, x - 4 : x + 4] = is_defect
    image = image[..., None] * rng.uniform(0.95, 1.05) + rng.normal(0, 3, mask.shape)
    return (image - 100 * mask).clip(0, 255).astype(np.uint8), 255 * mask


def write_parts(folder, count=40, first=0, suffix="png", change=lambda image: image, side=SIDE):
    """Every fourth is defective."""
    for seed in range(first, first + count):
        image, mask = part(seed, is_defect := seed % 4 == 0, side)
        kit.save(folder / ("defect" if is_defect else "good") / f"{seed}.{suffix}", change(image))
        if is_defect:
            kit.save(folder / f"masks/{seed}.png", mask)
    return folder
