"""Writes a network for ONNX Runtime. ONNX cannot decode files, so its metadata says how to."""

from __future__ import annotations

import json
from pathlib import Path

import numpy as np
import tensorflow as tf

from towers.errors import UserError
from towers.exporting.network import Network
from towers.exporting.saved_model import Arrays
from towers.exporting.versions import MODEL_FILES, Manifest

try:
    import onnx
    import onnxruntime
    import tf2onnx
except ImportError as error:
    raise UserError(
        f'--format onnx needs {error.name}. In the checkout, run: pip install ".[onnx]"'
    ) from None

_OPSET = 17


def write_onnx(folder: Path, network: Network, weights: Arrays, manifest: Manifest) -> None:
    with tf.Graph().as_default() as graph:
        inputs = {
            name: tf.compat.v1.placeholder(tensor.dtype, tensor.shape)
            for name, tensor in network.inputs.items()
        }
        outputs = network.apply(inputs, {k: tf.constant(weights[k]) for k in network.weights})
    names = {tensor.name: name for name, tensor in (*inputs.items(), *outputs.items())}
    try:
        model, _ = tf2onnx.convert.from_graph_def(
            graph.as_graph_def(),
            input_names=[tensor.name for tensor in inputs.values()],
            output_names=[tensor.name for tensor in outputs.values()],
            tensors_to_rename=names,
            opset=_OPSET,
        )
        onnx.checker.check_model(model)
    except Exception as error:  # The converter has no error class of its own.
        raise UserError(
            f"This model cannot be converted to ONNX: {str(error).strip().splitlines()[0]}. "
            "Replace that op, or use --format savedmodel."
        ) from None
    if network.batch is None:
        for value in (*model.graph.input, *model.graph.output):
            value.type.tensor_type.shape.dim[0].dim_param = "batch"
    metadata = manifest.as_json()
    metadata |= metadata.pop("calibration")
    onnx.helper.set_model_props(model, {key: json.dumps(item) for key, item in metadata.items()})
    onnx.save(model, folder / MODEL_FILES["onnx"])


def run_onnx(folder: Path, inputs: Arrays, batch: int | None) -> dict[str, np.ndarray]:
    """Outputs as TensorFlow gives them, with text as bytes."""
    session = onnxruntime.InferenceSession(
        folder / MODEL_FILES["onnx"], providers=["CPUExecutionProvider"]
    )
    rows = len(next(iter(inputs.values())))
    parts = [
        session.run(None, {name: x[start : start + (batch or rows)] for name, x in inputs.items()})
        for start in range(0, rows, batch or rows)
    ]
    joined = map(np.concatenate, zip(*parts, strict=True))
    return {
        output.name: np.char.encode(x.astype(str), "utf-8") if x.dtype == object else x
        for output, x in zip(session.get_outputs(), joined, strict=True)
    }
