"""Writes a pipeline for ONNX Runtime and OpenVINO. It takes pictures, and no files."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from towers.errors import UserError, needing_extra
from towers.exporting.pipeline import ORIGINAL_SIZE, Pipeline
from towers.exporting.versions import MODEL_FILES, Manifest

with needing_extra("onnx", "--format onnx"):
    import onnx
    import tf2onnx

# Or the converter would copy the whole graph before each of its passes, to go on should one fail.
os.environ.setdefault("TF2ONNX_CATCH_ERRORS", "false")

_OPSET = 18  # The first whose scatter takes a minimum or a maximum.
_REDUCTIONS = {"TensorScatterAdd": "add", "TensorScatterMax": "max", "TensorScatterMin": "min"}


def converted(pipeline: Pipeline) -> onnx.ModelProto:
    specs = pipeline.specs(pipeline.batch) | pipeline.trial_specs
    if pipeline.takes_pictures:
        specs["image"] = tf.TensorSpec([pipeline.batch, None, None, None], specs["image"].dtype)
    with tf.Graph().as_default() as graph:
        inputs = {name: tf.compat.v1.placeholder(s.dtype, s.shape) for name, s in specs.items()}
        # As arrays, the weights become constants where they are used. The converter loses the
        # padding of a convolution in a loop, if its kernel comes from outside.
        found = pipeline.exported(pipeline.run(pipeline.either(inputs), pipeline.network.values))
        outputs = {name: tf.identity(rows) for name, rows in found.items()}
    names = {tensor.name: name for name, tensor in (*inputs.items(), *outputs.items())}
    try:
        model, _ = tf2onnx.convert.from_graph_def(
            graph.as_graph_def(),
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
    for value in (*model.graph.input, *model.graph.output):
        axes = ["batch", "height", "width", "channels"] if value.name == "image" else ["batch"]
        for name, axis in zip(axes, value.type.tensor_type.shape.dim, strict=False):
            if not axis.dim_value:
                axis.dim_param = name
    if ORIGINAL_SIZE in inputs:  # An input with a value of its own is optional.
        unknown = onnx.numpy_helper.from_array(np.zeros((1, 2), np.int32), ORIGINAL_SIZE)
        model.graph.initializer.append(unknown)
    return model


def write_onnx(folder: Path, model: onnx.ModelProto, manifest: Manifest) -> None:
    metadata = manifest.as_json()
    metadata |= metadata.pop("calibration")
    onnx.helper.set_model_props(model, {key: json.dumps(item) for key, item in metadata.items()})
    onnx.save(model, folder / MODEL_FILES["onnx"])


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
