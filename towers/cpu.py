"""What this machine's CPU can do. Imports no TensorFlow, whose start-up depends on it."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path


def cpu_flags() -> set[str]:
    """Linux's names for the CPU's features, among other words; empty on other systems."""
    cpuinfo = Path("/proc/cpuinfo")
    return set(cpuinfo.read_text().split()) if cpuinfo.exists() else set()


def suits_onednn(flags: Collection[str]) -> bool:
    """On x86 without AVX-512, oneDNN convolves a batch of one in very slow reference code.

    TensorFlow would still switch it on for CPUs with AVX-VNNI, which many laptops have.
    """
    return "sse2" not in flags or "avx512f" in flags
