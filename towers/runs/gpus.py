"""What can be wrong with a machine's GPUs, found before the first step."""

from __future__ import annotations

import contextlib
import ctypes.util
import os
import re
import subprocess
import sys

import tensorflow as tf

_LIST_GPUS = "import tensorflow as tf; tf.config.list_physical_devices('GPU')"
_REASON = re.compile(r"\] (.*(?:Could not load|Cannot dlopen|cuInit|does not match DSO).*)")


def capabilities() -> list[tuple[int, int]]:
    """Each GPU's compute capability, NVIDIA's number for its generation."""
    details = map(tf.config.experimental.get_device_details, tf.config.list_physical_devices("GPU"))
    return [gpu["compute_capability"] for gpu in details if "compute_capability" in gpu]


def leave_alone() -> None:
    """Or TensorFlow's first eager op takes memory on each. A script that has run one keeps them."""
    with contextlib.suppress(RuntimeError):
        tf.config.set_visible_devices([], "GPU")


def why_unusable() -> str | None:
    """For when TensorFlow sees no GPU: its reason, if there is a driver and none is hidden."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1")
    if is_hidden or not ctypes.util.find_library("cuda"):
        return None
    # It gives the reason only once, as it starts, and only in a log that we keep quiet.
    verbose = os.environ | {"TF_CPP_MIN_LOG_LEVEL": "0", "TF_CPP_VMODULE": "dso_loader=1"}
    log = subprocess.run(
        [sys.executable, "-c", _LIST_GPUS], env=verbose, capture_output=True, errors="replace"
    ).stderr
    reasons = [f"  {reason[:200]}" for reason in dict.fromkeys(_REASON.findall(log))]
    return "\n".join(
        [
            "An NVIDIA driver is installed, but TensorFlow cannot use any GPU. It says:",
            *(reasons[:4] or ["  nothing; this build of it may have no GPU support."]),
            'Install its CUDA libraries with pip install ".[cuda]" in an environment without '
            "torch, and see that nvidia-smi lists the GPUs. To use the CPU, pass --device cpu.",
        ]
    )


def without_kernels() -> list[str]:
    """The generations here that TensorFlow was not compiled for. The driver compiles for them."""
    targets = tf.sysconfig.get_build_info().get("cuda_compute_capabilities", ())
    built = [divmod(int(re.sub(r"\D", "", target)), 10) for target in targets]
    return [
        f"{major}.{minor}"
        for major, minor in sorted(set(capabilities()))
        if built and not any(major == each[0] and minor >= each[1] for each in built)
    ]
