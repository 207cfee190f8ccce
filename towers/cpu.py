"""What this machine's CPU can do. Imports no TensorFlow, whose start-up depends on it."""

from __future__ import annotations

import os
import sys
from pathlib import Path

ONEDNN_SWITCH = "TF_ENABLE_ONEDNN_OPTS"


def cpu_flags() -> set[str]:
    """Linux's names for the CPU's features, among other words; empty on other systems."""
    cpuinfo = Path("/proc/cpuinfo")
    return set(cpuinfo.read_text().split()) if cpuinfo.exists() else set()


def avoid_slow_kernels() -> None:
    """Unless the user has chosen, or TensorFlow has: it reads the switch once, on import."""
    if _lacks_avx512() and "tensorflow" not in sys.modules:
        os.environ.setdefault(ONEDNN_SWITCH, "0")


def is_slow_on_single_images() -> bool:
    # Left to itself, TensorFlow switches oneDNN on for AVX-VNNI, which many laptops have.
    switch = os.environ.get(ONEDNN_SWITCH, str("avx_vnni" in cpu_flags()))
    return _lacks_avx512() and switch.lower() in ("1", "true")


def _lacks_avx512() -> bool:
    """On such an x86 CPU, oneDNN convolves a batch of one in very slow reference code."""
    flags = cpu_flags()
    return "sse2" in flags and "avx512f" not in flags
