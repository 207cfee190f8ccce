"""An export that stays loaded, and predicts on data in memory."""

from __future__ import annotations

from typing import Any

import numpy as np

from towers.data.io.images import encode_png
from towers.data.source import Sample
from towers.errors import UserError
from towers.exporting.saved_model import DEFAULT, IMAGE_BYTES, PICTURE, LoadedModel
from towers.exporting.versions import MODEL_FILES, Manifest, local_folder, versions_in
from towers.inference.loaded_run import Loaded, joined
from towers.internals.allocator import keep_freed_memory


class LoadedExport(Loaded):
    def __init__(self, path: str) -> None:
        super().__init__()
        folder = local_folder(path)
        version = [folder, *versions_in(folder).values()][-1]
        if not (version / MODEL_FILES["savedmodel"]).exists():
            raise UserError(
                f"{path} is no run folder, and holds no export with --format savedmodel. Check the "
                "path. An ONNX file runs in ONNX Runtime or OpenVINO."
            )
        self._has_range = Manifest.read(version).value_range is not None
        keep_freed_memory()
        self._model = LoadedModel(version)
        self._resources.callback(self._model.close)
        self._signature = PICTURE if PICTURE in self._model.signatures else DEFAULT
        self._inputs = self._model.inputs(self._signature)
        self._first_input = (
            "image" if {"image", IMAGE_BYTES} & set(self._inputs) else min(self._inputs)
        )

    def predict(self, frames: Any) -> Sample:
        """Takes pictures of any sizes, with the camera's own values. Returns a row for each."""
        return joined(map(self._run, self._samples(frames, self._first_input)))

    def _run(self, sample: Sample) -> Sample:
        if "image" in sample:
            sample = sample | self._picture(np.atleast_3d(sample["image"]))
        if missing := [name for name in self._inputs if name not in sample]:
            raise UserError(
                f"The export also takes {missing}. Give a dictionary of all its inputs."
            )
        for name, spec in self._inputs.items():
            if not spec.shape.is_compatible_with(given := sample[name].shape):
                raise UserError(f"Each {name!r} must have the shape {spec.shape}, not {given}.")
        return self._model.run(self._signature, {name: sample[name][None] for name in self._inputs})

    def _picture(self, image: np.ndarray) -> Sample:
        """An export without a signature for pictures gets each as a file."""
        if image.shape[2] == 2:
            raise UserError(f"A frame of shape {image.shape} is neither grey nor RGB.")
        if IMAGE_BYTES in self._inputs and image.dtype in (np.uint8, np.uint16):
            return {IMAGE_BYTES: np.array(encode_png(image[..., :3]), object)}
        takes_bytes = "image" not in self._inputs or self._inputs["image"].dtype == "uint8"
        if takes_bytes != (image.dtype == np.uint8) and not self._has_range:
            wanted = "uint8" if takes_bytes else "floats, as it was trained on"
            raise UserError(f"This export takes frames of {wanted}, not {image.dtype}.")
        return {"image": image}
