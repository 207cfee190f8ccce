"""An export that stays loaded, and predicts on data in memory."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from towers.data.io.images import encode_png
from towers.data.source import Sample
from towers.errors import UserError
from towers.exporting.opening import is_version, opened
from towers.exporting.saved_model import DEFAULT, IMAGE_BYTES, PICTURE, TENSOR
from towers.exporting.versions import Manifest, local_folder, versions_in
from towers.inference.loaded_run import Loaded, joined
from towers.internals.allocator import keep_freed_memory


class LoadedExport(Loaded):
    def __init__(self, path: str, runtime: str | None = None) -> None:
        super().__init__()
        folder = local_folder(path)
        version = [folder, *versions_in(folder).values()][-1]
        if not is_version(version):
            raise UserError(f"{path} is no run folder, and holds no export. Check the path.")
        manifest = Manifest.read(version)
        self.unusable_causes = manifest.unusable_causes or ()
        keep_freed_memory()
        self._model = opened(version, manifest, runtime)
        self._resources.callback(self._model.close)
        self._signature = PICTURE if PICTURE in self._model.signatures else DEFAULT
        self._inputs = self._model.inputs(self._signature)
        self._image = self._image_spec(manifest)
        self._has_range = bool(
            manifest.value_range or "value_range" in (manifest.preprocessing or ())
        )
        self._first_input = (
            "image" if {"image", IMAGE_BYTES} & set(self._inputs) else min(self._inputs)
        )

    def _image_spec(self, manifest: Manifest) -> tf.TensorSpec | None:
        spec = self._model.inputs(TENSOR if TENSOR in self._model.signatures else PICTURE).get(
            "image"
        )
        channels = spec and (spec.shape[-1] or (manifest.preprocessing or {}).get("channels", 3))
        return spec and tf.TensorSpec([None, None, channels], spec.dtype)

    def predict(self, frames: Any) -> Sample:
        """Takes pictures of any sizes, with the camera's own values. Returns a row for each."""
        return joined(map(self._run, self._frames(frames)))

    def _run(self, sample: Sample) -> Sample:
        if IMAGE_BYTES in self._inputs and "image" in sample:  # It has no signature for pictures.
            if (image := sample["image"]).dtype not in (np.uint8, np.uint16):
                raise UserError(
                    "This export takes frames of uint8 or uint16. Export its run again."
                )
            sample = sample | {IMAGE_BYTES: np.array(encode_png(image[..., :3]), object)}
        if missing := [name for name in self._inputs if name not in sample]:
            raise UserError(
                f"The export also takes {missing}. Give a dictionary of all its inputs."
            )
        for name, spec in self._inputs.items():
            if not spec.shape.is_compatible_with(given := sample[name].shape):
                raise UserError(f"Each {name!r} must have the shape {spec.shape}, not {given}.")
        return self._model.run(self._signature, {name: sample[name][None] for name in self._inputs})
