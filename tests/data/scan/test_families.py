"""Copies of a picture, and pictures of one part, never lie on two sides of a figure."""

import cv2
import numpy as np
import pytest

import towers
from tests import inspection_kit as kit
from tests.data.making import encode, write_folder
from tests.line_kit import DarkSpots, part
from towers.data.layouts import open_dataset
from towers.data.scan import likeness
from towers.data.splits.drawing import make_folds, split_dataset
from towers.data.splits.linking import Links

COPIES = {
    "bmp": lambda x: encode(x, "BMP"),
    "jpeg": lambda x: encode(x, "JPEG", quality=80),
    "brighter": lambda x: encode((x * 0.8 + 30).astype(np.uint8)),
    "flipped": lambda x: encode(x[:, ::-1].copy()),
    "turned": lambda x: encode(np.rot90(x).copy()),
    "halved": lambda x: encode(cv2.resize(x, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)),
}


def surface(seed, size=(128, 192)):
    return np.random.default_rng(seed).normal(120, 6, size).astype(np.uint8)


def filed(name, number):
    return f"{('good', 'defect')[number % 2]}/{name}"


def sides(dataset, part_of):
    """For each part, the splits that it lies in, whatever the seed, and its folds."""
    for seed in range(3):
        splits = split_dataset(dataset, seed=seed, val_fraction=0.2).splits
        yield [{part_of(name) for name in source.names} for source in splits.values()]
    folds, source = make_folds(dataset, 3, 0), dataset.train
    pairs = list(zip(source.names, source.groups, strict=True))
    yield [{part_of(name) for name, group in pairs if folds[group] == k} for k in range(3)]


def assert_whole(dataset, part_of, count):
    assert len(set(dataset.train.groups)) == count
    for parts in sides(dataset, part_of):
        assert sum(map(len, parts)) == len(set().union(*parts)) == count


@pytest.mark.parametrize("how", COPIES)
def test_copies_stay_with_their_original(tmp_path, how):
    files = {filed(f"{n}_a.png", n): encode(surface(n)) for n in range(20)}
    files |= {filed(f"{n}_b.png", n): COPIES[how](surface(n)) for n in range(20)}
    assert_whole(open_dataset(write_folder(tmp_path, files), "defect"), lambda name: name[:-6], 20)


@pytest.mark.parametrize(
    "name", ["p{0}_jpg.rf.{1:032x}.jpg", "SN10{0:02}-00{1}.png", "SN2024_00{0:02}_{1}.png"]
)
def test_names_may_tell_the_part(tmp_path, name):
    parts = {filed(name.format(n, view), n): n for n in range(20) for view in range(3)}
    files = {file: encode(surface(seed, (32, 32))) for seed, file in enumerate(parts)}
    assert_whole(open_dataset(write_folder(tmp_path, files), "defect"), parts.get, 20)


@pytest.mark.parametrize("has_labels", [True, False])
def test_a_serial_column_groups(tmp_path, has_labels):
    parts = {filed(f"{n}.png", n): n % 10 for n in range(30)}
    rows = [f"{name},{n % 2}," if has_labels else f"{name},," for name, n in parts.items()]
    rows = [f"{row}X{n}" for row, n in zip(rows, parts.values(), strict=True)]
    files = {file: encode(surface(seed, (32, 32))) for seed, file in enumerate(parts)}
    files["parts.csv"] = "\n".join([f"image,{'label' * has_labels},Serial No.", *rows])
    assert_whole(open_dataset(write_folder(tmp_path, files), "defect"), parts.get, 10)


@pytest.mark.parametrize("noise", [0.3, 2])
def test_plain_surfaces_under_one_lamp_stay_apart(tmp_path, noise):
    y, x = np.mgrid[-1:1:96j, -1:1:96j]
    lit = 160 - 50 * (x**2 + y**2) + 30 * (np.hypot(x, y) < 0.6)
    images = lit + np.random.default_rng(0).normal(0, noise, (60, 96, 96))
    files = {filed(f"{n}.png", n): encode(x.astype(np.uint8)) for n, x in enumerate(images)}
    assert len(set(open_dataset(write_folder(tmp_path, files), "defect").train.groups)) == 60


@pytest.mark.parametrize("size", [(16, 8), (96, 96)])
def test_flat_shapes_of_other_shades_are_no_copies(size, tmp_path):
    files = {filed(f"{n}.png", n): encode(kit.spotted(10 * n + 5, size)) for n in range(20)}
    files["good/again.bmp"] = encode(kit.spotted(5, size), "BMP")
    assert len(set(open_dataset(write_folder(tmp_path, files), "defect").train.groups)) == 20


def test_blocks_find_the_copies_among_many():
    rng = np.random.default_rng(0)
    grids = rng.normal(120, 6, (5000, 32, 32))
    grids = np.concatenate([grids, grids[:500] + rng.normal(0, 1.5, (500, 32, 32))])
    details, links = np.stack(list(map(likeness.detail_of, grids))), Links(len(grids))
    likeness.link_copies(details, links)
    firsts = np.array([links.first(index) for index in range(len(grids))])
    assert (firsts[:5000] == np.arange(5000)).all()
    assert np.mean(firsts[5000:] == np.arange(500)) > 0.95


def test_a_given_split_counts_its_copies_and_scores_without_them(tmp_path):
    def rows(split, seeds, serial):
        return [(f"{split}{n}.png", n, split, serial(n)) for n in seeds]

    listed = rows("train", range(24), str) + rows("val", range(30, 38), str)
    listed += rows("test", range(40, 48), str) + rows("test", [0, 1], "c{}".format)
    listed += rows("test", [50], lambda _: "2") + rows("val", [51], lambda _: "3")
    files = {
        name: encode(part(n, n % 4 == 0)[0].squeeze()[:, :: 1 if s == "train" else -1].copy())
        for name, n, s, _ in listed
    }
    table = [f"{name},{int(n % 4 == 0)},{split},{serial}" for name, n, split, serial in listed]
    data = write_folder(
        tmp_path / "d", files | {"l.csv": "\n".join(["image,label,split,serial", *table])}
    )
    notes = split_dataset(open_dataset(data, "defect"), seed=0, val_fraction=0.1).notes
    assert [note[:12] for note in notes[-2:]] == ["1 of 9 val i", "3 of 11 test"]
    run = kit.trained(DarkSpots, tmp_path / "run", data)
    assert [towers.evaluate(run, split=split)["samples"] for split in ("val", "test")] == [8, 8]


def test_a_val_of_nothing_but_copies_is_drawn_anew(tmp_path):
    files = {f"train/{filed(f'{n}.png', n)}": encode(surface(n)) for n in range(20)}
    files |= {f"val/{filed(f'{n}.bmp', n)}": COPIES["bmp"](surface(n)) for n in range(20)}
    dataset = split_dataset(
        open_dataset(write_folder(tmp_path, files), "defect"), seed=0, val_fraction=0.2
    )
    train, val = (
        {name.split("/")[-1][:-4] for name in one.names} for one in (dataset.train, dataset.val)
    )
    assert val and not train & val
