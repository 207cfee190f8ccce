"""Opens a version of either format, for `towers.load` and the server."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from towers.errors import UserError
from towers.exporting.saved_model import LoadedModel
from towers.exporting.versions import MODEL_FILES, Manifest

if TYPE_CHECKING:
    from towers.exporting.onnx_runtimes import OnnxModel

Opened: TypeAlias = "LoadedModel | OnnxModel"


def is_version(folder: Path) -> bool:
    return any((folder / name).exists() for name in MODEL_FILES.values())


def opened(version: Path, manifest: Manifest, runtime: str | None) -> Opened:
    if (version / MODEL_FILES["onnx"]).exists():
        from towers.exporting.onnx_runtimes import OnnxModel

        return OnnxModel(version, manifest, runtime)
    if runtime:
        raise UserError("A runtime is for ONNX. Leave it out, or export with --format onnx.")
    return LoadedModel(version)
