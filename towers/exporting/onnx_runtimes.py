"""Runs an ONNX export in ONNX Runtime or OpenVINO, under the signatures of a SavedModel."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from towers.config.fields import refuse_unknown
from towers.data.geometry.resizing import covered_size, mirror_to, resize_image, with_channels
from towers.data.io.images import decode_pixels
from towers.data.io.pixels import as_bytes
from towers.data.rows import concatenated, rows_of
from towers.errors import UserError, needing_extra
from towers.exporting import in_openvino
from towers.exporting.pipeline import AS_TAKEN, ORIGINAL_SIZE
from towers.exporting.saved_model import DEFAULT, IMAGE_BYTES, PICTURE, TENSOR, Arrays
from towers.exporting.versions import MODEL_FILES, Manifest
from towers.internals import cpu

with needing_extra("onnx", "An ONNX export"):
    import onnx

Runner = Callable[[Arrays], dict[str, np.ndarray]]
_Listing = Callable[[Arrays], Sequence[np.ndarray]]


def fixed(model: onnx.ModelProto, values: Mapping[str, np.ndarray]) -> onnx.ModelProto:
    """Returns a copy in which those of these inputs that it has are constants."""
    graph = (copy := _unset(model, *values)).graph
    for each in [each for each in graph.input if each.name in values]:
        graph.input.remove(each)
        graph.initializer.append(onnx.numpy_helper.from_array(values[each.name], each.name))
    return copy


def _unset(model: onnx.ModelProto, *inputs: str) -> onnx.ModelProto:
    """Returns a copy in which these inputs have no value of their own."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    own = {each.name for each in model.graph.input} & set(inputs)
    for each in [each for each in copy.graph.initializer if each.name in own]:
        copy.graph.initializer.remove(each)
    return copy


def runner(
    model: onnx.ModelProto,
    rounded: Sequence[str] = (),
    runtime: str | None = None,
    preprocessing: Mapping[str, Any] | None = None,
) -> Runner:
    """It takes one picture as a camera gives it, and gives text as bytes, as TensorFlow does.

    The nodes whose names start with one of `rounded` compute in bfloat16. With the manifest's
    `preprocessing`, OpenCV resizes 8-bit pictures as in training. That is quicker than the graph's
    own ops.
    """
    runtime, steps = runtime or ("openvino" if rounded else "onnxruntime"), preprocessing or {}
    refuse_unknown([runtime], _RUNTIMES, "runtime")
    resizes = bool(steps) and not (steps["resize"].startswith("none") or "value_range" in steps)
    model = _unset(model, ORIGINAL_SIZE)
    takes_size = ORIGINAL_SIZE in [each.name for each in model.graph.input]
    run = _RUNTIMES[runtime](model.SerializeToString(), rounded)
    names = [each.name for each in model.graph.output]

    def answer(inputs: Arrays) -> dict[str, np.ndarray]:
        inputs, size = dict(inputs), (AS_TAKEN, AS_TAKEN)
        if resizes:
            size, inputs["image"] = inputs["image"].shape[1:3], _placed(inputs["image"][0], steps)
        if takes_size:
            inputs[ORIGINAL_SIZE] = np.array([size], np.int32)
        return dict(zip(names, map(_text_as_bytes, run(inputs)), strict=True))

    return answer


def _placed(picture: np.ndarray, steps: Mapping[str, Any]) -> np.ndarray:
    size, picture = (steps["height"], steps["width"]), picture[..., :3]
    covered = covered_size(picture.shape[:2], size, steps.get("factor"))
    return mirror_to(resize_image(with_channels(picture, steps["channels"]), covered), size)[None]


def _text_as_bytes(rows: np.ndarray) -> np.ndarray:
    is_text = rows.dtype.kind in "OU"
    return np.char.encode(rows.astype(str), "utf-8").astype(object) if is_text else rows


def _onnxruntime(content: bytes, rounded: Sequence[str]) -> _Listing:
    import onnxruntime

    if rounded:
        raise UserError("This export's threshold was fitted in bfloat16, which takes openvino.")
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, cpu.usable_cores()
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    return lambda inputs: session.run(None, dict(inputs))


_RUNTIMES = {"onnxruntime": _onnxruntime, "openvino": in_openvino.compiled}


class OnnxModel:
    """Takes the place of a `LoadedModel`. It decodes files itself, since ONNX cannot."""

    def __init__(self, folder: Path, manifest: Manifest, runtime: str | None) -> None:
        try:
            model = onnx.load(folder / MODEL_FILES["onnx"])
        except Exception as error:  # Protobuf's share no base with those of files.
            raise UserError(
                f"{folder} is incomplete or damaged ({error}). Export it again."
            ) from None
        given = {each.name: _info(each) for each in model.graph.input if each.name != ORIGINAL_SIZE}
        outputs = {each.name: _info(each) for each in model.graph.output}
        self._run = runner(model, manifest.in_bfloat16, runtime, manifest.preprocessing)
        self._manifest = manifest
        inputs = dict.fromkeys((DEFAULT, TENSOR), given)
        if "image" in given and given["image"].tensor_shape.dim[1].size < 0:
            inputs = dict.fromkeys((DEFAULT, PICTURE), given)
        elif manifest.preprocessing:
            raise UserError(f"{folder} takes only pictures that are resized. Export its run again.")
        if manifest.preprocessing:
            files = {IMAGE_BYTES: _tensor_info(IMAGE_BYTES, tf.string, [None])}
            inputs[DEFAULT] = {name: x for name, x in given.items() if name != "image"} | files
        self.signatures = {
            name: tf.compat.v1.saved_model.build_signature_def(each, outputs)
            for name, each in inputs.items()
        }

    def inputs(self, signature: str) -> dict[str, tf.TensorSpec]:
        """Describes one row of each."""
        tensors = self.signatures[signature].inputs.items()
        return {n: tf.TensorSpec(tf.TensorShape(t.tensor_shape)[1:], t.dtype) for n, t in tensors}

    def run(self, signature: str, inputs: Arrays) -> dict[str, np.ndarray]:
        """One row at a time, since files differ in size and a model may take no batch."""
        rows = range(len(next(iter(inputs.values()))))
        return concatenated([self._one(rows_of(inputs, slice(n, n + 1))) for n in rows])

    def close(self) -> None:
        del self._run

    def _one(self, row: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        if IMAGE_BYTES in row:
            row["image"] = self._decoded(row.pop(IMAGE_BYTES)[0])[None]
        elif self._manifest.preprocessing and row["image"].shape[-1] not in (1, 3, 4):
            raise tf.errors.InvalidArgumentError(None, None, "a picture has 1, 3 or 4 channels")
        specs = self.inputs(PICTURE if PICTURE in self.signatures else TENSOR)
        return self._run({n: x.astype(specs[n].dtype.as_numpy_dtype) for n, x in row.items()})

    def _decoded(self, file: bytes) -> np.ndarray:
        manifest = self._manifest
        try:
            pixels = decode_pixels(file, manifest.stored_white)
            if (manifest.preprocessing or {})["decode"].startswith("8 "):
                return as_bytes(pixels)
            if pixels.dtype != np.uint16:
                raise UserError("this model takes PNG files of 16 bits, or tensors")
        except UserError as error:  # As a SavedModel would.
            raise tf.errors.InvalidArgumentError(None, None, str(error)) from None
        return pixels


def _info(value: onnx.ValueInfoProto) -> Any:
    tensor = value.type.tensor_type
    dtype = tf.as_dtype(onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type))
    return _tensor_info(value.name, dtype, [axis.dim_value or None for axis in tensor.shape.dim])


def _tensor_info(name: str, dtype: tf.DType, shape: list[int | None]) -> Any:
    sides = tf.TensorShape(shape).as_proto()
    return tf.compat.v1.TensorInfo(name=name, dtype=dtype.as_datatype_enum, tensor_shape=sides)
