"""Reads weights in timm's layout as slim's variables. Only safetensors, which cannot run code."""

from __future__ import annotations

import contextlib
import json
from pathlib import Path

import numpy as np

from towers import UserError
from towers.errors import needing_extra

_WEIGHTS, _CONFIG = "model.safetensors", "config.json"
_FILE_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin", ".ckpt")
_STATISTICS = {"running_mean": "moving_mean", "running_var": "moving_variance"}


def read_timm_weights(source: str) -> dict[str, np.ndarray]:
    """`source` is a safetensors file, a folder that holds one, or a Hugging Face name.

    The input scaling comes along as `input/mean` and `input/std`, if a config.json gives it.
    """
    tensors, path = read_tensors(source)
    return _as_slim(tensors) | _input_scaling(path.with_name(_CONFIG))


def read_tensors(source: str) -> tuple[dict[str, np.ndarray], Path]:
    """Returns them by their own names, and their file."""
    with needing_extra("pretrained", "--pretrained"):
        import safetensors.numpy

        path = _locate(source)
    try:
        return safetensors.numpy.load_file(path), path
    except (safetensors.SafetensorError, OSError) as error:
        raise UserError(
            f"{path} is not a readable safetensors file ({error}). Download it again, or, if it "
            "is a PyTorch pickle, convert it with safetensors.torch.save_file."
        ) from None


def _as_slim(tensors: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """`layer1.0.conv1.weight` becomes `layer1/0/conv1/weights`, and OIHW becomes HWIO."""
    weights = {}
    for key, value in tensors.items():
        module, _, kind = key.rpartition(".")
        if kind == "num_batches_tracked":
            continue
        if f"{module}.running_mean" in tensors:
            names = {"weight": "gamma", "bias": "beta", **_STATISTICS}
        else:
            names = {"weight": "weights", "bias": "biases"}
        value = value.transpose(2, 3, 1, 0) if value.ndim == 4 else value.T
        weights[f"{module.replace('.', '/')}/{names.get(kind, kind)}"] = value
    return weights


def _input_scaling(config: Path) -> dict[str, np.ndarray]:
    if not config.is_file():
        return {}
    try:
        given = json.loads(config.read_bytes()).get("pretrained_cfg", {})
        return {f"input/{k}": np.array(given[k], float) for k in ("mean", "std") if k in given}
    except (ValueError, AttributeError, TypeError) as error:
        raise UserError(
            f"Cannot read the input scaling from {config} ({error}). Repair that file, or remove "
            "it to use ImageNet's scaling."
        ) from None


def _locate(source: str) -> Path:
    path = Path(source).expanduser()
    if path.is_dir():
        path /= _WEIGHTS
    if path.is_file():
        return path
    if path.suffix in _FILE_SUFFIXES or source.startswith(("/", ".", "~")):
        raise UserError(f"There is no weights file {path}. Check the path after --pretrained.")
    import huggingface_hub as hub

    try:
        weights = hub.hf_hub_download(source, _WEIGHTS)
        hub.hf_hub_download(source, _CONFIG)
    except Exception as error:  # Its HTTP library's errors get through, and share no other base.
        # It turns to its cache by itself if the hub is away, but not if a proxy refuses.
        with contextlib.suppress(OSError, ValueError):
            hub.hf_hub_download(source, _CONFIG, local_files_only=True)
            return Path(hub.hf_hub_download(source, _WEIGHTS, local_files_only=True))
        raise UserError(
            f"Cannot get {_WEIGHTS} and {_CONFIG} of {source!r} from Hugging Face "
            f"({type(error).__name__}). Check the connection, any proxy, and the name, which looks "
            "like timm/resnet18.a1_in1k, or give --pretrained a local safetensors file."
        ) from None
    return Path(weights)
