"""Writes a network as a SavedModel, and runs one the way TensorFlow Serving does."""

from __future__ import annotations

import contextlib
import logging
import re
import weakref
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf
from tensorflow.python.saved_model import loader_impl

from towers.convolution import onednn
from towers.data.io.pixels import PixelScale
from towers.exporting.preprocessing import prepare_images, read_picture

if TYPE_CHECKING:
    from towers.exporting.network import Network

DEFAULT, TENSOR, SIZED_TENSOR = "serving_default", "tensor", "sized_tensor"  # Signatures.
IMAGE_BYTES, ORIGINAL_SIZE = "image_bytes", "original_size"

Arrays = Mapping[str, np.ndarray]


def write_saved_model(
    folder: Path,
    network: Network,
    weights: Arrays,
    takes_files: bool,
    scale: float | None,
    pixel_scale: PixelScale | None = None,
) -> None:
    """Unless it `takes_files`, the default signature takes tensors like the other."""
    module = tf.Module()
    with tf.device("CPU"):  # Not saved; it only keeps the export off a GPU that is training.
        module.weights = {name: tf.Variable(weights[name], name=name) for name in network.weights}

    rows = {name: tf.TensorSpec(t.shape[1:], t.dtype) for name, t in network.outputs.items()}

    @tf.function(autograph=False)
    def from_tensors(**inputs: tf.Tensor) -> dict[str, tf.Tensor]:
        if ORIGINAL_SIZE in network.inputs and ORIGINAL_SIZE not in inputs:
            inputs[ORIGINAL_SIZE] = tf.zeros([tf.shape(inputs["image"])[0], 2], tf.int32)
        values = {name: variable.read_value() for name, variable in module.weights.items()}
        if network.batch is None:
            return network.apply(inputs, values)

        def one(sample: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
            outputs = network.apply({name: row[None] for name, row in sample.items()}, values)
            return {name: rows[0] for name, rows in outputs.items()}

        return dict(tf.map_fn(one, inputs, fn_output_signature=rows, parallel_iterations=1))

    @tf.function(autograph=False)
    def from_files(**inputs: tf.Tensor) -> dict[str, tf.Tensor]:
        shape = tuple(network.inputs["image"].shape[1:])
        if shape[0] is None:
            files = inputs[IMAGE_BYTES]
            return dict(
                tf.map_fn(at_its_size, files, fn_output_signature=rows, parallel_iterations=1)
            )
        images, sizes = prepare_images(inputs.pop(IMAGE_BYTES), shape, scale, pixel_scale)
        inputs |= {ORIGINAL_SIZE: sizes} if ORIGINAL_SIZE in network.inputs else {}
        return dict(from_tensors(image=images, **inputs))

    def at_its_size(file: tf.Tensor) -> dict[str, tf.Tensor]:
        pixels = read_picture(file, channels := network.inputs["image"].shape[3], pixel_scale)
        pixels = tf.broadcast_to(pixels, [1, tf.shape(pixels)[0], tf.shape(pixels)[1], channels])
        return {name: row[0] for name, row in from_tensors(image=pixels).items()}

    specs = {
        name: tf.TensorSpec([None, *tensor.shape[1:]], tensor.dtype, name)
        for name, tensor in network.inputs.items()
    }
    signatures = {}
    if ORIGINAL_SIZE in specs:
        signatures[SIZED_TENSOR] = _traced(from_tensors, specs)
        del specs[ORIGINAL_SIZE]
    signatures |= dict.fromkeys((DEFAULT, TENSOR), _traced(from_tensors, specs))
    if takes_files:
        del specs["image"]
        specs[IMAGE_BYTES] = tf.TensorSpec([None], tf.string, IMAGE_BYTES)
        signatures[DEFAULT] = _traced(from_files, specs)
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    tf.saved_model.save(module, str(folder), signatures, options)


def _traced(function: Any, specs: Mapping[str, tf.TensorSpec]) -> Callable[..., Any]:
    return function.get_concrete_function(**specs)


class LoadedModel:
    """Lives in a session of its own, whose memory is given back with the last reference."""

    def __init__(self, folder: Path, use_gpu: bool = True) -> None:
        config = tf.compat.v1.ConfigProto(
            device_count={} if use_gpu else {"GPU": 0}, allow_soft_placement=True
        )
        # A restated convolution branches on its batch size. Where that is fixed, as in the loop
        # over tiles, Grappler's removal of dead branches can leave the results without a value.
        rewrites = config.graph_options.rewrite_options
        rewrites.loop_optimization = rewrites.OFF
        self._session = tf.compat.v1.Session(graph=tf.Graph(), config=config)
        weakref.finalize(self, self._session.close)
        with quiet(), self._session.graph.as_default():
            loader = loader_impl.SavedModelLoader(str(folder))
            onednn.restate_saved_graph(loader.get_meta_graph_def_from_tags(["serve"]).graph_def)
            meta_graph = loader.load(self._session, ["serve"])
        self.signatures = {
            name: signature
            for name, signature in meta_graph.signature_def.items()
            if not name.startswith("__")  # TensorFlow's own, for starting up.
        }

    def run(self, signature: str, inputs: Arrays) -> dict[str, np.ndarray]:
        tensors = self.signatures[signature]
        fetches = {name: tensors.outputs[name].name for name in sorted(tensors.outputs)}
        feeds = {tensors.inputs[name].name: values for name, values in inputs.items()}
        return dict(self._session.run(fetches, feeds))


def reason_of(error: tf.errors.OpError) -> str:
    """TensorFlow's own reason, without the graph's nodes and traceback around it."""
    message = error.message.rpartition("most recent call last):")[2].partition("[[")[0]
    reason = re.sub(r"\(\d\) \w+: +|assertion failed: ", "", message.strip().splitlines()[-1])
    return reason.strip(" [].")


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """TensorFlow and the converter warn of their own deprecations, which no user can act on."""
    with contextlib.ExitStack() as stack:
        for logger in map(logging.getLogger, ("tensorflow", "absl", "tf2onnx")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        yield
