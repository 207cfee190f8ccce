"""A model's forward pass as a bare graph: no devices, collectives, losses or Python."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np
import tensorflow as tf

from towers.context import Context
from towers.convolution.dft import SPECTRA
from towers.data.splits.held_out import PART
from towers.engine.batch import NO_INDEX, TowerBatch
from towers.engine.graph import Plan
from towers.engine.placement import ONCE
from towers.engine.tower import Tower
from towers.engine.variables import VariableSpec
from towers.errors import UserError
from towers.internals.tensorflow_names import TRAINING_ATTRIBUTES
from towers.tasks.base import Arrays, Tensors

_PYTHON_OPS = {"PyFunc", "PyFuncStateless", "EagerPyFunc"}

Choose = Callable[[Tensors], Tensors]


@dataclass(frozen=True)
class Network:
    """Each mapping gives the graph's tensors by our names. Weights are placeholders too."""

    graph: tf.compat.v1.GraphDef
    inputs: dict[str, tf.Tensor]  # Only those that the outputs depend on.
    weights: dict[str, tf.Tensor]
    values: Arrays  # Of the weights.
    outputs: dict[str, tf.Tensor]
    batch: int | None  # 1 if the model must know its batch size.

    def apply(self, inputs: Tensors, weights: Tensors) -> dict[str, tf.Tensor]:
        """Copy the network into the graph that is being built."""
        given = {tensor.name: inputs[name] for name, tensor in self.inputs.items()}
        given |= {tensor.name: weights[name] for name, tensor in self.weights.items()}
        # Within a loop, an import takes no tensor from outside it.
        given = {name: tf.identity(tensor) for name, tensor in given.items()}
        wanted = [tensor.name for tensor in self.outputs.values()]
        results = tf.graph_util.import_graph_def(self.graph, given, wanted, name="network")
        shaped = (
            tf.ensure_shape(new, old.shape)
            for new, old in zip(results, self.outputs.values(), strict=True)
        )
        return dict(zip(self.outputs, shaped, strict=True))


def build_network(plan: Plan, choose: Choose, values: Arrays, knows_parts: bool) -> Network:
    """`choose` picks the network's outputs from the model's predictions."""
    if not knows_parts:  # Every picture is new to an export.
        plan = replace(plan, inputs={name: x for name, x in plan.inputs.items() if name != PART})
    try:
        return _build(plan, choose, values, batch=None)
    except Exception:  # Training always has a fixed batch, so a model may count on one.
        return _build(plan, choose, values, batch=1)


def _build(plan: Plan, choose: Choose, values: Arrays, batch: int | None) -> Network:
    weights: dict[str, tf.Tensor] = {}

    def fetch(spec: VariableSpec) -> tf.Tensor:
        with tf.init_scope():
            return weights.setdefault(spec.name, tf.compat.v1.placeholder(spec.dtype, spec.shape))

    with tf.Graph().as_default() as graph:
        inputs = {
            name: tf.compat.v1.placeholder(spec.dtype, [batch, *spec.shape])
            for name, spec in plan.inputs.items()
        }
        rows = tf.shape(inputs.get("image", next(iter(inputs.values()))))[:1]
        context = Context(
            training=False,
            stage=plan.stage,
            num_classes=plan.num_classes,
            num_kinds=plan.num_kinds,
            dtype=tf.float32,
            progress=tf.ones([]),
            keys=tf.ensure_shape(tf.zeros(rows, tf.int64), [batch]),
            real=tf.ones(rows),
            all_sum=tf.identity,
            has_trained=plan.has_trained,
            outer_norms=plan.outer_norms,
        )
        seen = TowerBatch(inputs | {"index": context.keys + NO_INDEX}, tf.float32)
        predictions = Tower(plan.model, seen, context, fetch, plan.seed).predictions
        outputs = {name: tf.identity(tensor) for name, tensor in choose(predictions).items()}
    if not outputs:
        raise UserError(
            "The model predicts nothing that could be exported. Return its results in "
            "Outputs(predictions=...)."
        )
    spectra = _spectra(graph, weights, values)
    values = {**values, **{name: value for name, (_, value) in spectra.items()}}
    made = {name: tensor for name, (tensor, _) in spectra.items()}
    bare = _bare(graph, [tensor.op.name for tensor in outputs.values()], list(made.values()))
    weights |= made
    kept = {node.name for node in bare.node}
    inputs, weights = (_among(tensors, kept) for tensors in (inputs, weights))
    return Network(
        bare,
        inputs,
        weights,
        {n: values[n] for n in weights},
        dict(outputs),
        batch,
    )


def _spectra(
    graph: tf.Graph, weights: Tensors, values: Arrays
) -> dict[str, tuple[tf.Tensor, np.ndarray]]:
    """The transformed kernels, which an export stores in place of computing them for each call."""
    names = {tensor.ref(): name for name, tensor in weights.items()}
    made = {
        f"{names[kernel.ref()]}/spectrum_{number}": spectrum
        for number, (kernel, spectrum) in enumerate(graph.get_collection(SPECTRA))
        if spectrum.graph is graph and kernel.ref() in names
    }
    with ONCE.session(graph) as session:
        found = session.run(made, {x: values[n] for n, x in weights.items()}) if made else {}
    return {name: (tensor, found[name]) for name, tensor in made.items()}


def _bare(graph: tf.Graph, outputs: list[str], given: list[tf.Tensor]) -> tf.compat.v1.GraphDef:
    """Those that are `given` become placeholders."""
    whole, types = graph.as_graph_def(), {tensor.op.name: tensor for tensor in given}
    for node in (node for node in whole.node if node.name in types):
        tensor = types[node.name]
        node.CopyFrom(tf.compat.v1.NodeDef(name=node.name, op="Placeholder"))
        node.attr["dtype"].type = tensor.dtype.as_datatype_enum
        node.attr["shape"].shape.CopyFrom(tensor.shape.as_proto())
    in_functions = [node for function in whole.library.function for node in function.node_def]
    for node in (*whole.node, *in_functions):
        node.device = ""
        for name in TRAINING_ATTRIBUTES:
            node.attr.pop(name, None)
    bare = tf.compat.v1.graph_util.extract_sub_graph(whole, outputs)
    if any(node.op in _PYTHON_OPS for node in bare.node):
        raise UserError(
            "The predictions depend on tf.py_function or tf.numpy_function, and an export cannot "
            "hold Python code. Write that part in TensorFlow's ops."
        )
    return bare


def _among(tensors: Mapping[str, tf.Tensor], kept: set[str]) -> dict[str, tf.Tensor]:
    return {name: tensor for name, tensor in tensors.items() if tensor.op.name in kept}
