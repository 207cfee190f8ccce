import os
import subprocess
import sys

import pytest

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
