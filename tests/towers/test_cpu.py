import os
import subprocess
import sys

import pytest

import towers
from tests import inspection_kit as kit
from towers import cpu

IMPORT_ON_ANOTHER_CPU = """
import os, pathlib, sys
pathlib.Path.exists = lambda _: True
pathlib.Path.read_text = lambda _: "flags : " + sys.argv[1]
import towers
print(os.environ.get("TF_ENABLE_ONEDNN_OPTS"))
"""


@pytest.mark.parametrize(
    ("flags", "given", "expected"),
    [
        ("sse2 avx2 avx_vnni", None, "0"),
        ("sse2 avx2", "1", "1"),
        ("sse2 avx2 avx512f", None, "None"),
        ("asimd bf16", None, "None"),
    ],
)
def test_onednn_is_off_on_x86_without_avx512_unless_asked_for(flags, given, expected):
    environment = {k: v for k, v in os.environ.items() if k != "TF_ENABLE_ONEDNN_OPTS"}
    environment |= {"TF_ENABLE_ONEDNN_OPTS": given} if given else {}
    command = [sys.executable, "-c", IMPORT_ON_ANOTHER_CPU, flags]
    assert subprocess.check_output(command, env=environment, text=True).strip() == expected


def test_an_import_after_tensorflow_does_not_pretend_to_switch_onednn_off(monkeypatch):
    monkeypatch.setattr(cpu, "cpu_flags", lambda: {"sse2", "avx_vnni"})
    monkeypatch.delenv(cpu.ONEDNN_SWITCH, raising=False)
    assert "tensorflow" in sys.modules
    cpu.avoid_slow_kernels()
    assert cpu.is_slow_on_single_images()


@pytest.mark.parametrize(
    ("flag", "switch", "batch_size", "warns"),
    [
        ("avx2", "1", 3, True),
        ("avx2", "1", 4, False),
        ("avx_vnni", "0", 3, False),
        ("avx512f", "1", 3, False),
    ],
)
def test_a_tower_with_one_image_on_slow_kernels_is_pointed_out(
    flag, switch, batch_size, warns, tmp_path, monkeypatch, capfd
):
    monkeypatch.setattr(cpu, "cpu_flags", lambda: {"sse2", flag})
    monkeypatch.setenv(cpu.ONEDNN_SWITCH, switch)
    data, settings = kit.dataset(), {"device": "cpu", "num_gpus": 2, "batch_size": batch_size}
    towers.train(kit.Spots, data, model_dir=tmp_path, **settings)
    assert ("Warning: A tower has only one image" in capfd.readouterr().err) == warns
    towers.evaluate(tmp_path, data, split="train", **settings)
    assert ("Warning: A tower has only one image" in capfd.readouterr().err) == warns
