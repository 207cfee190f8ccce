"""What was written against the first release, or stored by it, keeps working.

The first release made all that is in `version_1/`: a finished run of `model.py` on `parts`, the
same run stopped after three steps, records, an export, and what they gave. Never make it again.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import towers
from tests import inspection_kit as kit
from tests import serving_kit
from tests.processes import read_tensors
from tests.released.commands import MODEL, TRAIN, outputs, run
from towers.config.trust import trust
from towers.exporting.saved_model import LoadedModel
from towers.runs.folder import RunFolder

STORED = Path(__file__).with_name("version_1")
EXPECTED = json.loads((STORED / "expected.json").read_text())


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    shutil.unpack_archive(STORED / "stored.zip", tmp_path)
    monkeypatch.chdir(tmp_path)
    trust(MODEL)  # As its user has, by naming it once.


def released(name):
    return set((STORED / name).read_text().splitlines())


def assert_scores(figures):
    for name, value in EXPECTED["evaluate"].items():
        assert figures[name] == (pytest.approx(value, 1e-3) if type(value) is float else value), (
            name
        )


@pytest.mark.slow
def test_json_keys_and_csv_columns_remain():
    assert released("outputs.txt") - set(outputs()) == set()


def test_a_finished_run_keeps_its_split_and_its_scores():
    assert_scores(run("evaluate", "--model_dir=finished", "--data_dir=parts"))


def test_records_hold_the_same_samples():
    figures = run("evaluate", "--model_dir=finished", "--data_dir=records", "--split=all")
    assert figures["samples"] == 18
    assert figures["loss"] == pytest.approx(EXPECTED["loss_on_records"], 1e-4)


def test_a_half_trained_run_ends_where_the_first_release_did():
    run(*TRAIN, "--model_dir=half")
    found, wanted = read_tensors("half"), read_tensors("finished")
    assert found.keys() == wanted.keys()
    for name, value in wanted.items():
        assert np.linalg.norm(found[name] - value) <= 2e-3 * np.linalg.norm(value) + 1e-6, name
    assert_scores(run("evaluate", "--model_dir=half"))
    assert RunFolder("half").checkpoints.load()[0].began_in == 1


def test_an_export_is_served():
    request = serving_kit.instances(Path("parts/part0/1.png").read_bytes())
    with serving_kit.server_thread("export") as url:
        status, answer = serving_kit.ask(url, "/v1/models/Released:predict", request)
    assert status == 200
    assert answer["predictions"][0]["score"] == pytest.approx(EXPECTED["served_score"], 1e-4)
    loaded = towers.load("export").predict([kit.load("parts/part0/1.png")])
    assert loaded["score"] == pytest.approx([EXPECTED["served_score"]], 1e-4)


def test_an_export_with_regions_joins_the_folder():
    report = run("export", "--model_dir=finished", "--export_dir=export", "--threshold=0.6")
    assert report["version"] == 2 and "region_area" in report["outputs"]
    files = np.array([Path("parts/part0/0.png").read_bytes()], object)
    outputs = LoadedModel(Path("export/2")).run("serving_default", {"image_bytes": files})
    assert not outputs["verdict"] and outputs["score"] > EXPECTED["evaluate"]["threshold"]
