"""Writes a network for ONNX Runtime. ONNX cannot decode files, so its metadata says how to."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from towers.errors import UserError
from towers.exporting.network import Network
from towers.exporting.saved_model import ORIGINAL_SIZE, Arrays
from towers.exporting.versions import MODEL_FILES, Manifest

try:
    import onnx
    import onnxruntime
    import tf2onnx
except ImportError as error:
    raise UserError(
        f'--format onnx needs {error.name}. In the checkout, run: pip install ".[onnx]"'
    ) from None

_OPSET = 18  # The first whose scatter takes a minimum or a maximum.
_REDUCTIONS = {"TensorScatterAdd": "add", "TensorScatterMax": "max", "TensorScatterMin": "min"}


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
            _with_explicit_padding(graph.as_graph_def()),
            input_names=[tensor.name for tensor in inputs.values()],
            output_names=[tensor.name for tensor in outputs.values()],
            tensors_to_rename=names,
            opset=_OPSET,
            custom_op_handlers={op: (_scatter, [op, kind]) for op, kind in _REDUCTIONS.items()},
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
    if ORIGINAL_SIZE in inputs:  # An input with a value of its own is optional.
        unknown = onnx.numpy_helper.from_array(np.zeros((1, 2), np.int32), ORIGINAL_SIZE)
        model.graph.initializer.append(unknown)
    metadata = manifest.as_json()
    metadata |= metadata.pop("calibration")
    onnx.helper.set_model_props(model, {key: json.dumps(item) for key, item in metadata.items()})
    onnx.save(model, folder / MODEL_FILES["onnx"])


def _with_explicit_padding(graph: tf.compat.v1.GraphDef) -> tf.compat.v1.GraphDef:
    """In a loop, the converter merges a Pad into its convolution and then loses it. Not a PadV2."""
    for function in graph.library.function:
        for node in [each for each in function.node_def if each.op == "Pad"]:
            zero = function.node_def.add(name=f"{node.name}/zero", op="Const")
            zero.attr["dtype"].type = node.attr["T"].type
            zero.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(0, node.attr["T"].type))
            node.op = "PadV2"
            node.input.insert(2, f"{zero.name}:output:0")
    return graph


def _scatter(graph: Any, node: Any, name: str, arguments: list[str]) -> None:
    """ONNX Runtime spreads a ScatterND over threads, which race where indices repeat."""
    indices = graph.make_node("Cast", node.input[1:2], {"to": onnx.TensorProto.INT64}).output[0]
    node.type = "ScatterND"
    if graph.get_rank(node.input[0]) == 1:
        flat = graph.make_const(f"{name}/flat", np.array([-1], np.int64)).output[0]
        node.type, indices = (
            "ScatterElements",
            graph.make_node("Reshape", [indices, flat]).output[0],
        )
    graph.replace_input(node, node.input[1], indices, 1)
    node.set_attr("reduction", arguments[-1])


def run_onnx(folder: Path, inputs: Arrays, batch: int | None) -> dict[str, np.ndarray]:
    """Outputs as TensorFlow gives them, with text as bytes."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3  # Errors only. It warns of every optional input.
    session = onnxruntime.InferenceSession(
        folder / MODEL_FILES["onnx"], options, providers=["CPUExecutionProvider"]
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
