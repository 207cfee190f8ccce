import os
import platform
import subprocess
import sys

import pytest

from towers.engine.placement import Placement
from towers.internals import cpu

IMPORT_ON_ANOTHER_CPU = """
import os, pathlib, sys
pathlib.Path.exists = lambda _: True
pathlib.Path.read_text = lambda _: "flags : " + sys.argv[1]
import towers
print(os.environ.get("TF_ENABLE_ONEDNN_OPTS"))
"""

PAGES_KEPT = """
import ctypes, sys
import psutil
import towers
from towers.internals.allocator import keep_freed_memory
if sys.argv[1] == "run":
    keep_freed_memory()
before = psutil.Process().memory_info().rss
ctypes.memset(ctypes.create_string_buffer(100_000_000), 1, 100_000_000)
print(psutil.Process().memory_info().rss - before > 90_000_000)
"""


@pytest.mark.parametrize(
    ("flags", "given", "expected"),
    [
        ("sse2 avx2", None, "1"),
        ("sse2 avx2", "0", "0"),
        ("sse2 avx", None, "None"),
        ("asimd bf16", None, "None"),
    ],
)
def test_onednn_is_on_from_avx2_unless_the_user_has_chosen(flags, given, expected):
    environment = {k: v for k, v in os.environ.items() if k != "TF_ENABLE_ONEDNN_OPTS"}
    environment |= {"TF_ENABLE_ONEDNN_OPTS": given} if given else {}
    command = [sys.executable, "-c", IMPORT_ON_ANOTHER_CPU, flags]
    assert subprocess.check_output(command, env=environment, text=True).strip() == expected


@pytest.mark.parametrize(
    ("flags", "variable", "limit", "lacks_avx512", "has_bfloat16"),
    [
        ("avx2", "ONEDNN", "ALL", True, False),
        ("", "ONEDNN", "", True, False),
        ("avx512bw avx512_bf16", "ONEDNN", "", False, True),
        ("avx512bw avx512_bf16", "ONEDNN", "avx2", True, False),
        ("avx512bw avx512_bf16", "DNNL", "AVX2_VNNI", True, False),
        ("avx512bw avx512_bf16", "ONEDNN", "AVX512_CORE", False, False),
    ],
)
def test_a_cpu_has_only_what_onednn_may_use(
    flags, variable, limit, lacks_avx512, has_bfloat16, monkeypatch
):
    monkeypatch.setattr(cpu, "_flags", lambda: set(flags.split()))
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")
    monkeypatch.delenv("ONEDNN_MAX_CPU_ISA", raising=False)
    monkeypatch.setenv(f"{variable}_MAX_CPU_ISA", limit)
    assert (cpu.is_x86_without_avx512(), cpu.has_bfloat16()) == (lacks_avx512, has_bfloat16)


@pytest.mark.parametrize(
    ("towers", "device_type", "threads"),
    [(1, "cpu", 0), (3, "cpu", 3), (9, "cpu", 1), (4, "gpu", 0)],
)
def test_cpu_towers_share_out_the_cores(towers, device_type, threads, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    config = Placement(towers=towers, device_type=device_type).session_config()
    assert config.intra_op_parallelism_threads == threads


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
@pytest.mark.parametrize(("doing", "kept"), [("import", "False"), ("run", "True")])
def test_freed_memory_is_kept_by_a_run_but_not_by_the_import(doing, kept):
    command = [sys.executable, "-c", PAGES_KEPT, doing]
    assert subprocess.check_output(command, text=True).strip() == kept
