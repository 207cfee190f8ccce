import json
import os
import pickle
import resource
import uuid

import numpy as np
import pytest
import tensorflow as tf

from towers import TrainingError, UserError
from towers.runs import checkpoints as module
from towers.runs.checkpoints import Checkpoints, Metadata, StageRecord


def save(folder, best=None, fallback=0):
    """The next checkpoint, whose weights hold its number."""
    checkpoints = Checkpoints(str(folder))
    number = checkpoints.next_number()
    record = StageRecord(10, step=number, best_checkpoint=best)
    marker = Metadata(number, "train", {"train": record}, fallback=fallback)
    checkpoints.save(marker, {"net/weights": np.full(64, number, np.float32)}, keep=2)


def loaded(folder, best=False):
    marker, state = Checkpoints(str(folder)).load(best)
    assert (state["net/weights"] == marker.number).all()
    return marker.number


def files(folder):
    return sorted(os.listdir(folder / "checkpoints"))


@pytest.fixture
def folder(tmp_path):
    save(tmp_path)
    save(tmp_path)
    return tmp_path


def test_tensorflow_opens_the_newest_by_the_runs_folder_even_after_a_move(folder, tmp_path_factory):
    moved = folder.rename(tmp_path_factory.mktemp("elsewhere") / "run")
    assert tf.train.load_checkpoint(str(moved)).get_tensor("net/weights")[0] == 2


def test_the_best_and_the_fallback_are_kept_beside_the_newest(folder):
    for _ in range(3):
        save(folder, best=2, fallback=3)
    save(folder, best=2, fallback=3)
    assert Checkpoints(str(folder)).numbers() == [2, 3, 5, 6]
    assert len(files(folder)) == 4 * 3
    assert (loaded(folder), loaded(folder, best=True)) == (6, 2)


@pytest.mark.parametrize(("renames", "counts"), [(0, 2), (1, 3)], ids=["marker", "pointer"])
def test_a_checkpoint_counts_once_its_marker_is_written(folder, monkeypatch, renames, counts):
    rename, done = os.replace, []

    def rename_or_die(*paths):
        if len(done) == renames:
            raise KeyboardInterrupt
        done.append(rename(*paths))

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "replace", rename_or_die)
        save(folder)
    assert "ckpt-000003.index" in files(folder)
    assert loaded(folder) == counts
    assert tf.train.load_checkpoint(str(folder)).get_tensor("net/weights")[0] == 2
    save(folder)
    assert loaded(folder) == counts + 1 and len(files(folder)) == 2 * 3


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 4] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("suffix", "damage"),
    [
        ("data*", flip_a_bit),
        ("data*", lambda path: os.truncate(path, 5)),
        ("data*", os.remove),
        ("index", flip_a_bit),
        ("index", lambda path: os.truncate(path, 0)),
        ("index", os.remove),
        ("json", lambda path: os.truncate(path, 30)),
        ("json", lambda path: path.write_text('{"format_version": 1, "stages": {}}')),
        ("json", lambda path: path.write_bytes(pickle.dumps(Metadata()))),
    ],
)
def test_a_damaged_checkpoint_falls_back_on_the_one_before(folder, capsys, suffix, damage):
    damage(next(folder.glob(f"checkpoints/ckpt-000002.{suffix}")))
    assert loaded(folder) == 1
    assert f"Warning: {folder}/checkpoints/ckpt-000002 is damaged" in capsys.readouterr().err


def test_a_damaged_best_checkpoint_gives_way_to_the_newest(folder, capsys):
    save(folder, best=1)
    os.remove(folder / "checkpoints/ckpt-000001.index")
    assert loaded(folder, best=True) == 3
    assert "ckpt-000001 is damaged" in capsys.readouterr().err


def test_a_damaged_checkpoint_does_not_push_out_a_sound_one(folder):
    os.remove(folder / "checkpoints/ckpt-000002.index")
    checkpoints = Checkpoints(str(folder))
    marker, state = checkpoints.load()
    marker.number = checkpoints.next_number()
    checkpoints.save(marker, state, keep=2)
    assert checkpoints.numbers() == [1, 3]


def test_with_every_checkpoint_damaged_nothing_starts_anew(folder):
    for path in folder.glob("checkpoints/*.index"):
        path.unlink()
    with pytest.raises(UserError, match=r"Every checkpoint in .* is damaged"):
        loaded(folder)


def test_a_reader_follows_a_trainer_that_removes_what_it_was_reading(folder, monkeypatch, capsys):
    reader = tf.compat.v1.train.NewCheckpointReader

    def overtaken(prefix):
        if prefix.endswith("2"):
            save(folder)
            save(folder)
        return reader(prefix)

    monkeypatch.setattr(tf.compat.v1.train, "NewCheckpointReader", overtaken)
    assert loaded(folder) == 4
    assert "damaged" not in capsys.readouterr().err


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_disk_keeps_the_last_good_checkpoint(folder, monkeypatch):
    before, write_tensors = files(folder), module._write_tensors

    def fill_disk(prefix, state):
        write_tensors(prefix, state)
        monkeypatch.setattr(uuid, "uuid4", lambda: uuid.UUID(int=0))
        os.symlink("/dev/full", f"{prefix}.json.00000000.partial")

    monkeypatch.setattr(module, "_write_tensors", fill_disk)
    with pytest.raises(TrainingError, match=r"is the disk full.*No space left"):
        save(folder)
    assert files(folder) == before and loaded(folder) == 2


def test_tensors_that_do_not_fit_leave_nothing_behind(folder):
    before, limits = files(folder), resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(TrainingError, match=r"Cannot write .*ckpt-000003; is the disk full"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
        try:
            save(folder)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert files(folder) == before and loaded(folder) == 2


def test_a_newer_marker_is_refused_and_not_taken_for_damage(folder):
    path = folder / "checkpoints/ckpt-000002.json"
    path.write_text(json.dumps({"format_version": 99}))
    with pytest.raises(UserError, match=r"ckpt-000002\.json has format version 99"):
        loaded(folder)


def test_only_our_own_files_are_ever_removed(folder):
    theirs = ["ckpt-000001-backup.zip", "ckpt-000001.json.bak", "ckpt-1.index", "ckpt-000009.txt"]
    ours = ["ckpt-000003.index.tempstate12", "ckpt-000007.json.0a1b2c3d.partial"]
    for name in theirs + ours:
        (folder / "checkpoints" / name).touch()
    save(folder)
    save(folder)
    assert set(files(folder)) > set(theirs) and len(files(folder)) == 2 * 3 + len(theirs)


@pytest.mark.parametrize("name", ["a\\b", "run[1]", "what?*"])
def test_wildcards_in_a_path_are_ordinary_letters(tmp_path, name):
    save(tmp_path / name)
    assert loaded(tmp_path / name) == 1
