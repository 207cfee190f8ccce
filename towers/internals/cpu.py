"""What this machine's CPU can do. Imports no TensorFlow, whose start-up depends on it."""

from __future__ import annotations

import functools
import os
import platform
import sys
from pathlib import Path

_ONEDNN_SWITCH, _THREADS_SWITCH = "TF_ENABLE_ONEDNN_OPTS", "TF_OVERRIDE_GLOBAL_THREADPOOL"
# The values of ONEDNN_MAX_CPU_ISA that rule out AVX-512, and those that rule out bfloat16.
_BELOW_AVX512 = ("SSE41", "AVX", "AVX2", "AVX2_VNNI", "AVX2_VNNI_2")
_BELOW_BFLOAT16 = (*_BELOW_AVX512, "AVX512_CORE", "AVX512_CORE_VNNI")


def configure_tensorflow() -> None:
    """Sets what TensorFlow reads once, unless the user has."""
    # Gives each logical CPU device threads of its own, as many as its session asks for.
    if not _has_tensorflow_started():
        os.environ.setdefault(_THREADS_SWITCH, "1")
    if wants_onednn() and "tensorflow" not in sys.modules:
        os.environ[_ONEDNN_SWITCH] = "1"


def sessions_set_threads() -> bool:
    """Otherwise all sessions share one pool, which has a thread for each core."""
    return os.environ.get(_THREADS_SWITCH, "").lower() in ("1", "true")


def wants_onednn() -> bool:
    """It has the fastest kernels from AVX2 on, but TensorFlow leaves it off on most such CPUs."""
    return "avx2" in _flags() and _ONEDNN_SWITCH not in os.environ


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def is_x86_without_avx512() -> bool:
    """As far as oneDNN may use it. Where the system does not say, it counts as absent."""
    has_avx512 = "avx512bw" in _flags() and _onednn_limit() not in _BELOW_AVX512
    return platform.machine().lower() in ("x86_64", "amd64") and not has_avx512


def has_bfloat16() -> bool:
    return any("bf16" in flag for flag in _flags()) and _onednn_limit() not in _BELOW_BFLOAT16


def _has_tensorflow_started() -> bool:
    eager = sys.modules.get("tensorflow.python.eager.context")
    return bool(eager and getattr(eager.context_safe(), "_initialized", False))


@functools.cache
def _flags() -> frozenset[str]:
    """Linux's names for the CPU's features, among other words; empty on other systems."""
    cpuinfo = Path("/proc/cpuinfo")
    return frozenset(cpuinfo.read_text().split() if cpuinfo.exists() else ())


def _onednn_limit() -> str:
    return (os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA", "")).upper()
