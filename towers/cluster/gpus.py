"""What can be wrong with a machine's GPUs, found before the first step."""

from __future__ import annotations

import contextlib
import ctypes.util
import importlib.metadata
import os
import re
import subprocess
import sys
from pathlib import Path

import tensorflow as tf

from towers.errors import UserError

_LIST_GPUS = "import tensorflow as tf; tf.config.list_physical_devices('GPU')"
_REASON = re.compile(r"\] (.*(?:Could not load|Cannot dlopen|cuInit|does not match DSO).*)")
_CUDNN = "nvidia-cudnn-cu12"
# cuDNN 9.11 dropped the generations before Turing: V100, P100 and GTX 10xx among them.
_TURING, _LAST_CUDNN_BEFORE_TURING = (7, 5), "9.10.2.21"

Capability = tuple[int, int]  # NVIDIA's number for a GPU's generation.


def capabilities(used: slice = slice(None)) -> list[Capability]:
    found = tf.config.list_physical_devices("GPU")[used]
    details = map(tf.config.experimental.get_device_details, found)
    return [gpu["compute_capability"] for gpu in details if "compute_capability" in gpu]


def keep_to(share: slice) -> None:
    try:
        tf.config.set_visible_devices(tf.config.list_physical_devices("GPU")[share], "GPU")
    except RuntimeError:
        raise UserError(
            "Several Slurm tasks see this node's GPUs, and TensorFlow has begun to use them before "
            "this task could take its share. Give srun --gpus-per-task."
        ) from None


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


def compiled_for() -> list[Capability]:
    """From the header that TensorFlow was built with, since not every build info lists them."""
    header = Path(tf.sysconfig.get_include(), "third_party/gpus/cuda/cuda_config.h").read_text()
    [listed] = re.findall(r"#define TF_CUDA_COMPUTE_CAPABILITIES(.*)", header)
    return [divmod(int(number), 10) for number in re.findall(r"\d+", listed)]


def without_kernels(generations: list[Capability]) -> list[str]:
    """Those that TensorFlow was not compiled for. The driver compiles for them."""
    built = compiled_for()
    return [
        f"{major}.{minor}"
        for major, minor in sorted(set(generations))
        if not any(major == each[0] and minor >= each[1] for each in built)
    ]


def refuse_too_old(generations: list[Capability]) -> None:
    """Or the first convolution would fail, with an error that names neither cause."""
    oldest = min(generations, default=_TURING)
    found = "A GPU here has compute capability {}.{}".format(*oldest)
    if oldest < (needed := min(compiled_for(), default=oldest)):
        raise UserError(
            f"{found}, and this TensorFlow needs {needed[0]}.{needed[1]}. Pick other GPUs with "
            "CUDA_VISIBLE_DEVICES, or pass --device cpu."
        )
    cudnn = next(iter(importlib.metadata.distributions(name=_CUDNN)), None)
    if cudnn and oldest < _TURING and _release(cudnn.version) > _release(_LAST_CUDNN_BEFORE_TURING):
        raise UserError(
            f"{found}, for which cuDNN {cudnn.version} has no kernels. Run: pip install "
            f"{_CUDNN}=={_LAST_CUDNN_BEFORE_TURING}"
        )


def _release(version: str) -> list[int]:
    return [int(part) for part in version.split(".")[:2]]
