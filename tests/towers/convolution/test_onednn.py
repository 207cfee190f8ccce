"""Nothing falls into oneDNN's reference convolution, by oneDNN's own account."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from towers.internals import cpu

PARTS = {"layers", "train", "evaluate", "predict", "check", "export", "serve", "keras"}


@pytest.mark.slow
@pytest.mark.skipif("avx2" not in cpu._flags(), reason="needs an x86 CPU with AVX2")
@pytest.mark.parametrize("limit", ["AVX2", "ALL"])
def test_no_command_and_no_layer_uses_reference_code(limit, tmp_path):
    switches = {"TF_ENABLE_ONEDNN_OPTS": "1", "ONEDNN_MAX_CPU_ISA": limit, "ONEDNN_VERBOSE": "1"}
    command = [sys.executable, Path(__file__).with_name("reference_probe.py"), tmp_path, "120"]
    output = subprocess.check_output(command, env=os.environ | switches, text=True)
    _, *parts = re.split(r"^PART (\w+)$", output, flags=re.MULTILINE)
    kernels = {
        name: re.findall(r"exec,cpu,convolution,(.*)", text)
        for name, text in zip(parts[::2], parts[1::2], strict=True)
    }
    slow = {name: [k for k in used if "ref" in k.split(",")[0]] for name, used in kernels.items()}
    assert slow.pop("unrouted") or limit == "ALL", "the trap is gone, and so can its remedy be"
    assert {name for name, used in kernels.items() if used} >= PARTS
    assert slow == {name: [] for name in PARTS}
