"""Run folders of version 3 open, and gain what version 4 has.

Their release made all that is in `version_3/`: a finished run of `model.py` on `parts`, the same
run stopped after three steps, and the first one's figures. Never make it again.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import towers
from benchmarks.camera_faults import FAULTS, changed
from tests import inspection_kit as kit
from tests.line_kit import part
from tests.processes import read_tensors
from tests.released.commands import MODEL
from tests.released.model import Released
from towers.runs.folder import RunFolder

STORED = Path(__file__).with_name("version_3")
EXPECTED = json.loads((STORED / "expected.json").read_text())


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    shutil.unpack_archive(STORED / "stored.zip", tmp_path)
    monkeypatch.chdir(tmp_path)


class Edited(Released):
    def decision_head(self, pooled, mask, context):
        return -super().decision_head(pooled, mask, context)


def assert_scores(run):
    figures = towers.evaluate(run, model=MODEL)
    for name, value in EXPECTED.items():
        assert figures[name] == (pytest.approx(value, 1e-3) if type(value) is float else value)


def test_a_finished_run_rejects_blank_frames_and_learns_the_rest_without_training():
    good = part(100, side=80)[0]
    faults = ("black", "white", "lamp off", "far out of focus")
    frames = [good, *(changed(good, FAULTS[name]) for name in faults)]
    usable = towers.predict("finished", frames, model=MODEL)["usable"]
    assert usable.tolist() == [True, False, False, False, True]

    before = read_tensors("finished")
    towers.train(MODEL, "parts", model_dir="finished")
    assert all(np.array_equal(v, before[name]) for name, v in read_tensors("finished").items())
    assert towers.predict("finished", frames)["usable"].tolist() == [True, *[False] * 4]
    assert_scores("finished")
    with pytest.raises(towers.UserError, match="no longer computes"):
        towers.predict("finished", frames, model=Edited)
    for path in Path("parts").glob("*/*.jpg"):
        kit.save(Path("copy", path.parent.name, f"{path.stem}.png"), kit.load(path))
    assert towers.evaluate("finished", "copy")["samples"] == EXPECTED["samples"]


def test_a_run_keeps_its_samples_beside_files_that_would_stop_a_new_one():
    Path("parts/labels.xlsx").write_bytes(b"PK")
    Path("parts/train.txt").write_text(next(Path("parts").glob("good/*")).name)
    assert_scores("finished")
    with pytest.raises(towers.UserError, match=r"labels\.xlsx"):
        towers.train(MODEL, "parts", model_dir="new")
    towers.train(MODEL, "parts", model_dir="finished")
    assert_scores("finished")
    assert RunFolder("finished").facts().conventions.stored_white


def test_a_half_trained_run_ends_where_its_release_did():
    assert_scores("finished")
    towers.train(MODEL, "parts", model_dir="half")
    found, wanted = read_tensors("half"), read_tensors("finished")
    for name, value in wanted.items():
        assert np.linalg.norm(found[name] - value) <= 2e-3 * np.linalg.norm(value) + 1e-6, name
    marker = RunFolder("half").checkpoints.load()[0]
    assert marker.began_in == 3 and marker.probe
