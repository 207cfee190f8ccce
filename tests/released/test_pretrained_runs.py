"""A pretrained SegDecNet and a PatchCore of version 3 keep their own nets.

That release made all that is in `version_3/pretrained.zip`, on a tiny ResNet of random weights: the
two runs, their data, and their figures. Never make it again.
"""

import json
import shutil
from pathlib import Path

import pytest

import towers
from towers.runs.folder import RunFolder


@pytest.mark.parametrize("run", ["segdecnet", "patchcore"])
def test_it_scores_as_it_did_before_and_after_its_command_is_repeated(run, tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).with_name("version_3") / "pretrained.zip", tmp_path)
    monkeypatch.chdir(tmp_path)
    expected = json.loads(Path("expected.json").read_text())[run]
    for _ in range(2):
        figures = towers.evaluate(run, "parts", split="test")
        assert {name: figures[name] for name in expected} == pytest.approx(expected, 1e-4)
        towers.train(run, "parts", model_dir=run, pretrained="net.safetensors")
    assert "weigh" not in RunFolder(run).checkpoints.newest().stages
