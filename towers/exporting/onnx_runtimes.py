"""Runs an ONNX export in ONNX Runtime or OpenVINO, under the signatures of a SavedModel."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from towers.config.fields import refuse_unknown
from towers.data.io.images import decode_pixels
from towers.data.io.pixels import as_bytes
from towers.data.rows import concatenated, rows_of
from towers.errors import UserError, needing_extra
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
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    graph, own = copy.graph, [each.name for each in model.graph.input if each.name in values]
    for listed in (graph.input, graph.initializer):
        for each in [each for each in listed if each.name in own]:
            listed.remove(each)
    graph.initializer.extend(onnx.numpy_helper.from_array(values[name], name) for name in own)
    return copy


def runner(model: onnx.ModelProto, rounded: Sequence[str], runtime: str | None = None) -> Runner:
    """It takes pictures as a camera gives them, and gives text as bytes, as TensorFlow does.

    The nodes whose names start with one of `rounded` compute in bfloat16.
    """
    runtime = runtime or ("openvino" if rounded else "onnxruntime")
    refuse_unknown([runtime], _RUNTIMES, "runtime")
    raw = fixed(model, {ORIGINAL_SIZE: np.full((1, 2), AS_TAKEN, np.int32)})
    run, names = (
        _RUNTIMES[runtime](raw.SerializeToString(), rounded),
        [x.name for x in raw.graph.output],
    )
    return lambda inputs: {
        name: np.char.encode(x.astype(str), "utf-8").astype(object) if x.dtype.kind in "OU" else x
        for name, x in zip(names, run(inputs), strict=True)
    }


def _onnxruntime(content: bytes, rounded: Sequence[str]) -> _Listing:
    import onnxruntime

    if rounded:
        raise UserError("This export's threshold was fitted in bfloat16, which takes openvino.")
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, cpu.usable_cores()
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    return lambda inputs: session.run(None, dict(inputs))


def _openvino(content: bytes, rounded: Sequence[str]) -> _Listing:
    openvino, lock = load_openvino(bool(rounded)), threading.Lock()
    model = (core := openvino.Core()).read_model(content)
    for op in model.get_ordered_ops() if rounded else ():
        if not op.get_friendly_name().startswith(tuple(rounded)):
            op.get_rt_info()["precise_0"] = ""  # Distances and pixels' places need all digits.
    # Also float32 must be asked for, or some CPUs would round.
    hint = {"INFERENCE_PRECISION_HINT": "bf16" if rounded else "f32"}
    compiled = core.compile_model(model, "CPU", hint)

    def run(inputs: Arrays) -> list[np.ndarray]:
        with lock:  # Its calls share one request.
            return list(compiled(dict(inputs)).to_tuple())

    return run


def load_openvino(in_bfloat16: bool) -> Any:
    if in_bfloat16 and not cpu.has_bfloat16():
        raise UserError(
            "This CPU has no bfloat16 arithmetic, which takes AVX512-BF16 or AMX. Use an export "
            "without --precision."
        )
    os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")  # Importing it would report the use.
    with needing_extra("openvino", "The runtime openvino"):
        import openvino
    return openvino


_RUNTIMES = {"onnxruntime": _onnxruntime, "openvino": _openvino}


class OnnxModel:
    """Takes the place of a `LoadedModel`. It decodes files itself, since ONNX cannot."""

    def __init__(self, folder: Path, manifest: Manifest, runtime: str | None) -> None:
        try:
            model = onnx.load(folder / MODEL_FILES["onnx"])
        except Exception as error:  # Protobuf's share no base with those of files.
            raise UserError(
                f"{folder} is incomplete or damaged ({error}). Export it again."
            ) from None
        enlarges = (manifest.preprocessing or {}).get("factor", 1) > 1
        if enlarges and (runtime == "openvino" or manifest.in_bfloat16):
            raise UserError(
                f"{folder} enlarges its pictures, and OpenVINO's scores then differ from the "
                "run's. Use an export in float32, in ONNX Runtime."
            )
        given = {each.name: _info(each) for each in model.graph.input if each.name != ORIGINAL_SIZE}
        outputs = {each.name: _info(each) for each in model.graph.output}
        self._run, self._manifest = runner(model, manifest.in_bfloat16, runtime), manifest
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
