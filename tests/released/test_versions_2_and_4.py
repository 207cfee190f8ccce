"""Run folders of versions 2 and 4, and records and an export of version 2, open and resume.

Each folder holds a finished run of `model.py` on `parts`, the same run stopped after three steps,
and what the first gave. Version 2's pictures have 12 bits, and its masks hold 255 beside 1, both
of which a new run would read otherwise. Never make them again.
"""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import towers
from tests import inspection_kit as kit
from tests.processes import read_tensors
from tests.released.commands import MODEL
from tests.released.model import Released
from towers.runs.folder import RunFolder


@pytest.fixture
def expected(request, tmp_path, monkeypatch):
    stored = Path(__file__).with_name(f"version_{request.param}")
    shutil.unpack_archive(stored / "stored.zip", tmp_path)
    monkeypatch.chdir(tmp_path)
    return json.loads((stored / "expected.json").read_text())


def score_of(run):
    folder = towers.predict(run, "parts/defect/0.png", model=MODEL)["output_dir"]
    with open(f"{folder}/predictions.csv", encoding="utf-8-sig") as file:
        row = next(csv.DictReader(file))
    return row["error"] or float(row["score"])


def assert_scores(run, expected, model=MODEL):
    figures = towers.evaluate(run, model=model)
    for name, value in expected["evaluate"].items():
        assert figures[name] == (pytest.approx(value, 1e-3) if type(value) is float else value)


@pytest.mark.parametrize("expected", [2, 4], indirect=True)
def test_a_finished_run_scores_as_it_did_and_is_not_written_to(expected):
    before = {path: path.read_bytes() for path in Path("finished").glob("*.*")}
    assert_scores("finished", expected, Released())
    if Path("finished/split.csv").exists():
        assert score_of("finished") == pytest.approx(expected["score"], 1e-4)
    else:  # The top 8 of 12 bits look like a dead lamp, until the run has seen its pictures again.
        assert "too dark" in score_of("finished")
    assert before == {path: path.read_bytes() for path in Path("finished").glob("*.*")}


@pytest.mark.parametrize("expected", [2, 4], indirect=True)
def test_a_half_trained_run_ends_where_its_release_did_and_is_then_of_today(expected):
    towers.train(Released(), "parts", model_dir="half")
    found, wanted = read_tensors("half"), read_tensors("finished")
    assert found.keys() == wanted.keys()
    for name, value in wanted.items():
        assert np.linalg.norm(found[name] - value) <= 2e-3 * np.linalg.norm(value) + 1e-6, name
    assert len(RunFolder("half").split()) == 20 and RunFolder("half").manifest()
    assert json.loads(Path("half/run.json").read_text())["format_version"] > 4
    # Today's rule has fitted its threshold.
    kept = {name: expected["evaluate"][name] for name in ("samples", "loss", "average_precision")}
    assert_scores("half", {"evaluate": kept}, Released())


@pytest.mark.parametrize("expected", [2], indirect=True)
def test_repeated_training_learns_the_usable_frames_and_keeps_a_split_csv_of_the_users(expected):
    Path("finished/split.csv").write_text("my notes")
    towers.train(MODEL, "parts", model_dir="finished")
    assert Path("finished/split.csv").read_text() == "my notes"
    assert score_of("finished") == pytest.approx(expected["score"], 1e-4)
    assert_scores("finished", expected)


@pytest.mark.parametrize("expected", [4], indirect=True)
def test_records_and_an_export_of_version_2(expected):
    figures = towers.evaluate("finished", "records", model=MODEL, split="all")
    assert figures["loss"] == pytest.approx(expected["loss_on_records"], 1e-4)
    found = towers.load("export/1").predict([kit.load("parts/defect/0.png")])
    assert found["score"] == pytest.approx([expected["score"]], 1e-4)
