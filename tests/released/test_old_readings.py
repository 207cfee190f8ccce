"""Runs of version 1 store neither samples nor split, so both must be found again.

That release made the digests and `readings.json`, which holds each case's fingerprint and the
checksums of what training saw. Never make them again.
"""

import hashlib
import json
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest

from tests.data.layouts.test_real_habits import kind_folders, table
from tests.data.making import blot, encode, mask_file, picture, pixels, write_folder
from towers.data.io.images import decode_pixels
from towers.data.io.options import Reading
from towers.data.io.pixels import PixelScale
from towers.data.layouts import open_dataset
from towers.data.scan.scaling import scaled
from towers.data.splits.drawing import split_dataset
from towers.errors import UserError
from towers.runs.migrations.lost_manifest import LostManifest
from towers.runs.migrations.lost_split import find_split


def filed(image, mask):
    files = {f"{('good', 'bad')[i % 2]}/{i}.png": image(i) for i in range(8)}
    return files | {f"masks/{i}.png": mask for i in (1, 3)}


def thermal(seed):
    return encode(pixels(seed, (12, 10)) // 8 + np.uint16(29_700))


def within(*folders):
    return {
        f"{folder}/{i}.jpg": picture(9 * n + i)
        for n, folder in enumerate(folders)
        for i in range(3)
    }


def masked(*masks, folders=("",)):
    names = [(f"{folder}{i}", masks[i % len(masks)]) for folder in folders for i in range(8)]
    files = {f"images/{name}.jpg": picture(seed) for seed, (name, _) in enumerate(names)}
    return files | {f"masks/{name}.png": encode(mask) for name, mask in names}


STRAY = blot(255) + np.pad(np.uint8([[1]]), ((0, 11), (0, 9)))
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
    "test_public": (
        "defect",
        within("train/good", "test_public/good", "test_public/bad"),
        "3149524b1a3f",
    ),
    "train2017": (
        "defect",
        masked(blot(), blot(0), folders=("train2017/", "val2017/")),
        "5e0868d022cd",
    ),
    "numbered splits": (
        "classification",
        within("train1/a", "train1/b", "test1/c"),
        "e198909f52b7",
    ),
    "inner verdict": (
        "defect",
        within("good/zoom", "defect/normal", "defect/zoom"),
        "e2f6aa8678c9",
    ),
    "further words": ("defect", within("good", "good_2024", "normal_wear"), "153ceb3f0a58"),
    "stray pixel": ("defect", masked(STRAY, blot(255), blot(0)), "d93bed1ee43f"),
    "no black": ("defect", filed(picture, encode(blot() + 1)), "9701ef1e8e76"),
    "unknown heading": ("defect", table("image,Pass/Fail", *"010101"), "1ab5e539cdb5"),
    "two verdicts": ("defect", table("image,defect,rejected", *["1,0", "0,0"] * 3), "3dc77966b4b4"),
    "trainval": (
        "defect",
        masked(blot(), blot(0)) | {"trainval.txt": "0\n1\n2\n3", "test.txt": "4\n5"},
        "3fbdf4bdc5d4",
    ),
    "masks beside a list": (
        "defect",
        table("image,label", *"010101") | {"masks/1.png": mask_file()},
        "1ab5e539cdb5",
    ),
    "unpaired masks": (
        "classification",
        within("images") | {f"masks/m{i}.png": picture(i + 5) for i in range(3)},
        "77c2a7637034",
    ),
    "encoded pixels": (
        "defect",
        table("ImageId,ClassId,EncodedPixels", *["0,1 5", "1,1 5"] * 3),
        "1ab5e539cdb5",
    ),
    "pixel values": (
        "segmentation",
        masked(blot(), blot(2)) | {"_classes.csv": "Pixel Value,Class\n0,none\n1,pit\n2,cut"},
        "12e970e1e365",
    ),
}


def digest(dataset):
    seen = [dataset.class_names]
    for split, source in dataset.splits.items():
        for index, name in enumerate(source.names):
            arrays = {key: values.tolist() for key, values in source.get(index).items()}
            seen.append((split, name, int(source.labels[index]), source.groups[index], arrays))
    return hashlib.sha256(ascii(seen).encode()).hexdigest()[:12]


# That release gave these wrong labels, classes or splits. No reader does so any more.
MISREAD = {
    "is_ok": None,
    "trainval": None,
    "encoded pixels": None,
    "western names": "#N/A",
    "title": "could be a title",
    "numbered splits": "unknown label 'c'",
    "inner verdict": "one means good and the other defective",
    "further words": "may mean good or a kind of defect",
    "unpaired masks": "No classification data",
}
CLASS_NAMES = {
    "title": ("Surface types", "clean", "pit"),
    "pixel values": ("class_0", "class_1", "class_2"),
}


def found_again(folder, case):
    kind, files, _ = CASES[case]
    run = json.loads((Path(__file__).parent / "version_1/readings.json").read_text())[case]

    def draw(dataset, folds, evens):
        return split_dataset(dataset, seed=0, val_fraction=0.2, evens=evens)

    def find(dataset):
        found = find_split(dataset, draw, run["fingerprint"], run["seen"])
        return found if CLASS_NAMES.get(case) in (None, dataset.class_names) else None

    lost = LostManifest(kind, run["seen"], lambda dataset: find(dataset) is not None)
    reading = Reading(kinds=(), binary_masks=True)
    return find(open_dataset(write_folder(folder, files), kind, reading=reading, manifest=lost))


@pytest.mark.parametrize("case", [case for case in CASES if case not in MISREAD])
def test_samples_and_splits_are_those_of_the_first_release(tmp_path, case):
    assert digest(scaled(found_again(tmp_path, case), PixelScale(top_bits=True))) == CASES[case][2]


@pytest.mark.parametrize(("case", "cause"), MISREAD.items())
def test_data_that_was_misread_never_passes_for_the_runs_own(tmp_path, case, cause):
    with pytest.raises(UserError, match=cause) if cause else nullcontext():
        assert found_again(tmp_path, case) is None


def test_a_new_file_that_would_come_out_blank_is_refused():
    scale, wide = PixelScale(top_bits=True), pixels(0, (12, 10))
    with pytest.raises(UserError, match="leave nothing of it"):
        scale.checked(decode_pixels(thermal(0)))
    np.testing.assert_array_equal(scale.checked(wide * np.uint16(256)), wide)
