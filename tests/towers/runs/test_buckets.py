"""Data, runs, records and exports on an S3 server."""

import json
import os
import zipfile

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import towers
from tests.bucket_kit import BUCKET, bucket, put_pictures
from tests.tiny_models import BatchNormNet, Offset
from towers import TrainingError, UserError
from towers.data.io import storage
from towers.data.io.options import Reading
from towers.data.layouts import open_dataset
from towers.data.tools.prepare import prepare
from towers.runs import locks
from towers.runs.checkpoints import Checkpoints, Metadata, StageRecord

pytestmark = pytest.mark.slow
DATA = f"{BUCKET}/parts"


@pytest.fixture(scope="module")
def running():
    with bucket() as server:
        put_pictures(DATA)
        yield server


@pytest.fixture
def server(running):
    yield running
    running.fault = lambda *_: None


def download(folder, target):
    for name in storage.walk(folder):
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        (target / name).write_bytes(storage.read_bytes(f"{folder}/{name}"))
    return target


def test_a_run_in_a_bucket_equals_a_local_one_and_exports_into_it(server, tmp_path):
    settings = {"stage": "body", "steps_per_checkpoint": 4, "steps_per_log": 1, "steps_per_eval": 8}
    run, local = f"{BUCKET}/runs/one", download(DATA, tmp_path / "parts")
    expected = towers.train(BatchNormNet, local, model_dir=tmp_path / "run", **settings)
    found = towers.train(BatchNormNet, DATA, model_dir=run, **settings)
    assert found["stages"]["body"]["digest"] == expected["stages"]["body"]["digest"]
    assert (
        storage.read_bytes(f"{run}/metrics.jsonl") == (tmp_path / "run/metrics.jsonl").read_bytes()
    )
    events = EventAccumulator(str(download(run, tmp_path / "copy") / "tensorboard/body")).Reload()
    assert [event.step for event in events.Scalars("train/loss")] == [*range(1, 9)]

    exports = f"{BUCKET}/exports"
    server.fault = lambda method, path: path.endswith("1/saved_model.pb") and "before"
    with pytest.raises(UserError, match="An injected fault"):
        towers.export(run, exports, force=True)
    server.fault = lambda *_: None
    assert towers.export(run, exports, force=True)["path"] == f"{exports}/2"
    assert sorted(storage.children(exports)) == [".published", "2"]
    manifest = json.loads(storage.read_bytes(f"{exports}/2/assets.extra/towergrad.json"))
    assert manifest["labels"] == ["blue", "grün [1]", "red"]
    with pytest.raises(UserError, match=f"{exports} holds savedmodel versions"):
        towers.export(run, exports, format="onnx")


def test_records_and_zips_read_like_the_folder(server, tmp_path):
    prepare(DATA, f"{BUCKET}/records", shard_size=10)
    with zipfile.ZipFile(tmp_path / "parts.zip", "w") as archive:
        for name in storage.walk(DATA):
            archive.writestr(name, storage.read_bytes(f"{DATA}/{name}"))
    storage.upload(str(tmp_path / "parts.zip"), f"{BUCKET}/parts.zip")

    def pictures(path):
        sources = open_dataset(path, "classification").splits.values()
        return sorted(each.get(i)["image"].tobytes() for each in sources for i in range(len(each)))

    assert len(pictures(DATA)) == 24
    assert pictures(f"{BUCKET}/records") == pictures(f"{BUCKET}/parts.zip") == pictures(DATA)


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("suffix", ["2.index", "2.data-00000-of-00001", "2.json", "/checkpoint"])
def test_a_failed_write_leaves_only_whole_checkpoints(server, when, suffix):
    folder = f"{BUCKET}/{when}-{suffix.strip('/')}"

    def save(number):
        marker = Metadata(number, "s", {"s": StageRecord(9)})
        Checkpoints(folder).save(marker, {"w": np.full(9, number)}, keep=2)

    save(1)
    server.fault = lambda method, path: method == "PUT" and path.endswith(suffix) and when
    with pytest.raises(TrainingError, match="Earlier checkpoints are intact"):
        save(2)
    marker, state = Checkpoints(folder).load()
    is_marked = suffix == "/checkpoint" or (suffix, when) == ("2.json", "after")
    assert marker.number == state["w"][0] == 1 + is_marked
    assert len(storage.children(f"{folder}/checkpoints")) == 3 * marker.number


def test_a_store_that_does_not_answer_is_no_empty_folder(server):
    server.fault = lambda *_: "before"
    with pytest.raises(storage.Unreachable, match="cannot be reached"):
        Checkpoints(f"{BUCKET}/runs/one").numbers()


def test_a_file_whose_writing_fails_does_not_appear(server):
    with pytest.raises(KeyError), storage.open_file(f"{BUCKET}/half", "wb") as file:
        file.write(b"a part")
        raise KeyError
    assert not storage.exists(f"{BUCKET}/half")


def test_a_living_trainer_keeps_its_folder_and_a_silent_one_loses_it(server, monkeypatch):
    monkeypatch.setattr(locks, "SECONDS_PER_BEAT", 0.1)
    monkeypatch.setattr(locks, "BEATS_TO_WAIT", 600)
    folder, settings = f"{BUCKET}/contested", {"stage": "first", "val_fraction": 0}
    with locks.locked(folder), pytest.raises(UserError, match="Another trainer is running"):
        towers.train(Offset, Offset.samples(1), model_dir=folder, **settings)

    def take_over(step):
        if step.step == 2:
            with locks.locked(folder):
                pass

    monkeypatch.setattr(locks, "BEATS_TO_WAIT", 2)
    server.fault = lambda method, path: method == "PUT" and path.endswith(".beat") and "before"
    with pytest.raises(TrainingError, match="has taken over"):
        towers.train(Offset, Offset.samples(1), model_dir=folder, hooks=[take_over], **settings)
    assert not Checkpoints(folder).numbers()


def test_a_trainer_that_loses_its_claim_during_an_upload_marks_nothing(server):
    folder = f"{BUCKET}/stalled"

    def evict(method, path):
        if method == "PUT" and path.endswith(".index"):
            for name in storage.children(f"{folder}/.claims"):
                storage.remove(f"{folder}/.claims/{name}")

    server.fault = evict
    with pytest.raises(TrainingError, match="has taken over"):
        towers.train(Offset, Offset.samples(1), model_dir=folder, stage="first", val_fraction=0)
    assert not Checkpoints(folder).numbers()


def test_checkpoints_that_cannot_be_removed_stay_whole(server):
    checkpoints = Checkpoints(f"{BUCKET}/keeping")
    server.fault = lambda method, path: method == "DELETE" and path.endswith(".json") and "before"
    for number in (1, 2):
        checkpoints.save(Metadata(number, "s", {"s": StageRecord(9)}), {"w": np.ones(1)}, keep=1)
    assert [marker.number for marker, _ in checkpoints.load_all()] == [1, 2]


def test_a_fault_of_the_store_is_no_bad_file(server):
    server.fault = lambda method, path: path.endswith("/3.png") and "before"
    with pytest.raises(storage.Unreachable, match=r"3\.png cannot be reached"):
        open_dataset(DATA, "classification", reading=Reading(skip_bad=True))


def test_prepare_can_be_repeated_after_its_last_write_has_failed(server):
    server.fault = lambda method, path: path.endswith("/towers_manifest.json") and "before"
    with pytest.raises(UserError, match="cannot be reached"):
        prepare(DATA, f"{BUCKET}/again")
    server.fault = lambda *_: None
    assert prepare(DATA, f"{BUCKET}/again")["samples"] == {"train": 24}


def test_a_list_in_a_folder_of_its_own_finds_its_images(server):
    put_pictures(f"{BUCKET}/listed/images", 3)
    storage.write_bytes(
        f"{BUCKET}/listed/lists/all.csv", b"image,label\nimages/red/0.png,a\nimages/blue/2.png,b\n"
    )
    assert len(open_dataset(f"{BUCKET}/listed/lists/all.csv", "classification").train) == 2


@pytest.mark.parametrize(
    "folder, message", [("s3://none/run", "s3://none does not exist"), ("s3:/plant/run", "a slash")]
)
def test_a_wrong_address_is_named(server, folder, message):
    with pytest.raises(UserError, match=message):
        towers.train(Offset, Offset.samples(1), model_dir=folder, stage="first", val_fraction=0)


def test_an_unknown_scheme_names_the_remedy():
    with pytest.raises(UserError, match="Nothing here can open nosuch://"):
        storage.exists(os.path.join("nosuch://plant", "parts"))
