"""Old runs store no split, so their rules must go on giving what the first release gave.

That release made the digests. Never make them again.
"""

import hashlib

import numpy as np
import pytest

from tests.data.making import blot, encode, mask_file, picture, pixels, write_folder
from tests.data.test_real_habits import kind_folders, table
from towers.data.layouts import open_dataset
from towers.data.reading.options import Reading
from towers.data.splits import split_dataset
from towers.data.version_1 import decode_new_image, old_reading
from towers.errors import UserError


def filed(image, mask):
    files = {f"{('good', 'bad')[i % 2]}/{i}.png": image(i) for i in range(8)}
    return files | {f"masks/{i}.png": mask for i in (1, 3)}


def thermal(seed):
    return encode(pixels(seed, (12, 10)) // 8 + np.uint16(29_700))


STRIP = encode(np.maximum(blot(), np.uint8([255, *[0] * 9])))
GROUPS = ["0,a"] * 3 + ["1,a", "1,b", "1,c", "0,d", "1,d", "0,", "1,"]
CASES = {
    "kind folders": ("defect", kind_folders(), "d96a55c96c04"),
    "thermal": ("defect", filed(thermal, mask_file()), "62b384be8194"),
    "ignored strip": ("defect", filed(picture, STRIP), "db88937371fd"),
    "is_ok": ("defect", table("image,is_ok", *["TRUE", "TRUE", "FALSE"] * 3), "a509e9f10db0"),
    "merged cells": ("defect", table("image,label,group", *GROUPS), "50cb1735ece5"),
    "beside annotations": (
        "defect",
        filed(picture, mask_file()) | {"bad/1.txt": "0 .5 .5 .2 .2"},
        "f2dfd35c1fc8",
    ),
    "western names": (
        "classification",
        table("image,label", *["gut", "Größe", "#N/A"] * 3, encoding="cp1252"),
        "71076510c19e",
    ),
    "title": (
        "classification",
        table("image,label", *"010101") | {"labels.txt": "Surface types\nclean\npit"},
        "142a01058ca1",
    ),
}


def digest(dataset):
    seen = [dataset.class_names]
    for split, source in dataset.splits.items():
        for index, name in enumerate(source.names):
            arrays = {key: values.tolist() for key, values in source.get(index).items()}
            seen.append((split, name, int(source.labels[index]), source.groups[index], arrays))
    return hashlib.sha256(ascii(seen).encode()).hexdigest()[:12]


@pytest.mark.parametrize("case", CASES)
def test_samples_and_splits_are_those_of_the_first_release(tmp_path, case):
    kind, files, expected = CASES[case]
    dataset = open_dataset(write_folder(tmp_path, files), kind, reading=old_reading(Reading()))
    assert digest(split_dataset(dataset, seed=0, val_fraction=0.2)) == expected


def test_a_new_file_that_would_come_out_blank_is_refused():
    with pytest.raises(UserError, match="leave nothing of it"):
        decode_new_image(thermal(0))
    wide = pixels(0, (12, 10))
    np.testing.assert_array_equal(decode_new_image(encode(wide * np.uint16(256)))[..., 0], wide)
