"""Whatever happens to a layout's files, no photo gets another label."""

import hashlib
import posixpath
import random

import pytest

from tests.data.layouts import samples
from tests.data.layouts.samples import PARTS, SAMPLES
from tests.data.making import write_folder
from towers.data.io.options import Reading
from towers.data.layouts import open_dataset
from towers.data.splits.leaks import image_keys
from towers.data.splits.pooling import pooled
from towers.errors import UserError

TRUTH = {
    hashlib.sha256(samples.photo(seed)).hexdigest()[:16]: ("good", "defect")[bad]
    for seed, bad in enumerate(PARTS.values())
}
# Where good images have no file of their own, nothing can tell that a defect's file was deleted.
SPARSE = {
    "sparse yolo": samples.photos() | samples.each("labels/{}.txt", samples.yolo, True),
    "sparse labelme": samples.photos("{name}.png") | samples.each("{}.json", samples.labelme, True),
    "sparse voc": samples.photos("{name}.png") | samples.each("{}.xml", samples.voc, True),
    "sparse masks": samples.photos() | samples.each("masks/{}.png", samples.mask, True),
}
EVERY = SAMPLES | SPARSE | {"class_folders": samples.SORTED}
STRAYS = {
    "notes.txt": "Taken on line 3.",
    "drawn/zz.png": samples.mask("", 1),
    "masks/zz.png": samples.mask("", 1),
    "labels/zz.txt": samples.yolo("", 1),
    "old/zz.json": samples.labelme("zz", 1),
    "export.json": samples.coco(),
    "backup/annotations.xml": samples.cvat(),
    "empty.json": "",
    "sizes.csv": samples.lines(lambda name, _: f"{name}.png,50,40", "file,width,height"),
    "part03.mat": b"MATLAB 5.0",
}


def renamed(name, rng):
    folder, (stem, suffix) = posixpath.dirname(name), posixpath.splitext(posixpath.basename(name))
    file = rng.choice(
        [
            *(f"{stem}{end}{suffix}" for end in ("x", " (1)", "_old", " - Copy", "_1")),
            *(f"{start}{stem}{suffix}" for start in ("x", "Copy of ")),
            *(f"{stem}{end}" for end in ("", f"{suffix}.bak", suffix[:-1], suffix.upper())),
            f"{stem.upper()}{suffix}",
        ]
    )
    return posixpath.join(folder, file)


def changed(files, rng, layout):
    files = dict(files)
    for _ in range(rng.choice([1, 1, 2, 4])):
        name, change = rng.choice(sorted(files)), rng.randrange(5)
        folder = name.rpartition("/")[0]
        if change == 0 and layout not in SPARSE:
            del files[name]
        elif change == 1:
            files[renamed(name, rng)] = files[name]
        elif change == 2:
            files.update([rng.choice(sorted(STRAYS.items()))])
        elif change == 3 and folder and layout != "class_folders":  # There it names the class.
            misspelt = folder[:-2] + folder[-1]
            files = {n.replace(f"{folder}/", f"{misspelt}/", 1): c for n, c in files.items()}
        else:
            files[renamed(name, rng)] = files.pop(name)
    return files


@pytest.mark.parametrize("layout", EVERY)
def test_no_photo_gets_another_label(tmp_path, layout):
    kind = "classification" if layout == "class_folders" else "defect"
    clean = open_dataset(write_folder(tmp_path / "clean", EVERY[layout]), kind)
    assert clean.findings.layout == layout or layout in SPARSE
    assert len(clean.train) == len(PARTS)
    for seed in range(40):
        files = changed(EVERY[layout], random.Random(seed), layout)
        folder = write_folder(tmp_path / str(seed), files)
        for skip_bad in (False, True):
            try:
                dataset = open_dataset(folder, kind, reading=Reading(skip_bad=skip_bad))
            except UserError:
                continue
            source, change = pooled(dataset), (seed, skip_bad, set(files) ^ set(EVERY[layout]))
            for key, label in zip(image_keys(source), source.labels, strict=True):
                assert dataset.class_names[label] == TRUTH.get(key), change
            present = {n for n, content in files.items() if content in samples.SORTED.values()}
            assert present <= {*source.names, *dataset.findings.unused} or all(
                name in " ".join(dataset.findings.skipped)
                for name in present - {*source.names, *dataset.findings.unused}
            ), change
