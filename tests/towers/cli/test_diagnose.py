"""The one command for an owner of GPUs."""

import json
import subprocess

import pytest

from towers.checking import diagnosis
from towers.cli.main import main

MODEL = ("--model", "tests.tiny_models:BatchNormNet", "--device", "cpu")


@pytest.mark.slow
def test_it_checks_and_times_both_placements(tmp_path, capsys):
    report = tmp_path / "report.md"
    assert main(["diagnose", *MODEL, "--steps", "3", "--report", str(report), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    checks = {(c["placement"], c["shards"]): c["largest_error"] for c in found["checks"]}
    assert checks["cpu", 3] == checks["mirrored", 3] == 0
    assert 0 < checks["cpu", None] < 1e-4 and 0 < checks["mirrored", None] < 1e-4
    timed = [(row["placement"], row["towers"]) for row in found["scaling"] if row["efficiency"]]
    assert timed == [("cpu", 1), ("cpu", 2), ("mirrored", 1), ("mirrored", 2)]
    assert report.read_text().startswith("# towergrad's diagnosis: passed")


def test_a_failed_command_is_named_and_the_others_still_run(tmp_path, monkeypatch, caplog):
    def run(words, **_):
        if "--placement=mirrored" in words:
            return subprocess.CompletedProcess(words, 2, "", "Error: No NCCL.\nSome advice.")
        speed = 100 if "--num_gpus=1" in words else 150
        result = {"stages": {"body": {"images_per_second": speed, "input_wait": 0.0}}}
        return subprocess.CompletedProcess(words, 0, json.dumps(result), "")

    monkeypatch.setattr(diagnosis, "_machine", dict)
    monkeypatch.setattr(subprocess, "run", run)
    report = tmp_path / "report.md"
    assert main(["diagnose", *MODEL, "--report", str(report)]) == 1
    assert "Error: No NCCL." in caplog.text
    for part in ("diagnosis: FAILED", "| cpu | 2 | 150 | 0 | 0.75 |", "Some advice."):
        assert part in report.read_text()


def test_bad_input_is_refused_before_anything_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(diagnosis, "_run", lambda *_: pytest.fail("A command was started."))
    report = tmp_path / "report.md"
    command = ["diagnose", *MODEL, "--report", str(report)]
    assert main([*command, "--data_dir", str(tmp_path / "typo")]) == 2
    assert "does not exist" in capsys.readouterr().err
    assert not report.exists()
    report.write_text("mine")
    assert main(command) == 2
    assert report.read_text() == "mine"
