"""A defect model with known maps, pictures for it, and its regions from each way of scoring."""

import csv
from pathlib import Path

import numpy as np
import tensorflow as tf

from tests import inspection_kit as kit
from towers import Dataset, Source

COLUMNS = ("x", "y", "width", "height", "area")
KINDS = ("dim", "bright")
GREY, DIM, BRIGHT = 20, 180, 250


class Patches(kit.Spots):
    """A bright patch is a defect, and its brightness tells its kind."""

    def predict(self, grey, batch):
        # It changes nothing, but a converter must get a ResNet's padded convolution right.
        padded = tf.pad(grey[..., None], [[0, 0], [1, 1], [1, 1], [0, 0]])
        kernel = np.pad(np.float32([[1]]), 1)[..., None, None]
        grey = tf.nn.conv2d(padded, kernel, 1, "VALID")[..., 0]
        outline, mask = (tf.nn.max_pool2d(grey[..., None], n, n, "SAME") for n in (2, 8))
        return {
            "score": tf.reduce_max(grey, [1, 2]),
            "mask": mask[..., 0],
            "outline": outline[..., 0],
            "kinds": tf.nn.softmax(50 * tf.concat([0.85 - mask, mask - 0.85], -1)),
        }


def picture(size, *patches):
    """Each patch is x, y, width, height and its grey level."""
    image = np.full(size, GREY, np.uint8)
    for x, y, width, height, level in patches:
        image[y : y + height, x : x + width] = level
    return image


class Pictures(Source):
    """`kinds` overrules the kinds that the patches' brightness gives."""

    def __init__(self, images, kinds=None):
        super().__init__([int(image.max() >= DIM) for image in images])
        self.images = images
        self.kinds = kinds or [int(i.max() >= DIM) + int(i.max() >= BRIGHT) - 1 for i in images]

    def get(self, index):
        image, kind = self.images[index], self.kinds[index]
        mask = (image >= DIM).astype(np.uint8)
        kinds = {"kind": np.int64(kind), "kind_mask": mask * np.uint8(kind + 1)}
        return {"image": image[..., None], "mask": mask, **kinds}


def dataset(size, **splits):
    """The threshold that is fitted on it lies between GREY and DIM."""
    images = [picture(size), picture(size, (8, 8, 8, 8, DIM)), picture(size, (8, 8, 8, 8, BRIGHT))]
    splits = {"train": Pictures(images), "val": Pictures(images)} | splits
    return Dataset(**splits, class_names=("good", "defect"), kind_names=KINDS)


def listed_regions(folder):
    """By a file's stem, the kind, x, y, width, height and area of each row in defects.csv."""
    regions = {}
    with open(Path(folder, "defects.csv"), encoding="utf-8-sig", newline="") as file:
        for row in csv.DictReader(file):
            cells = (row["kind"], *(int(row[name]) for name in COLUMNS))
            regions.setdefault(Path(row["file"]).stem, []).append(cells)
    return regions


def exported_regions(outputs, names):
    """The same from an export's outputs, whose rows have these names."""
    regions = {}
    for row, name in enumerate(names):
        count, kinds = outputs["region_count"][row], outputs["region_kind"][row]
        assert bool(outputs["verdict"][row]) == (count > 0) and set(kinds[count:]) <= {-1}
        for n in range(count):
            cells = (KINDS[kinds[n]], *(outputs[f"region_{key}"][row][n] for key in COLUMNS))
            regions.setdefault(name, []).append(cells)
    return regions
