"""Writes a network as a SavedModel, and runs one the way TensorFlow Serving does."""

from __future__ import annotations

import contextlib
import logging
import re
import weakref
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from towers.convolution import onednn
from towers.data.rows import rows_of
from towers.exporting.decoding import decode_picture, requiring
from towers.exporting.pipeline import ORIGINAL_SIZE, Pipeline
from towers.internals.tensorflow_names import SavedModelLoader
from towers.tasks.base import Tensors

DEFAULT, TENSOR, SIZED_TENSOR, PICTURE = "serving_default", "tensor", "sized_tensor", "picture"
IMAGE_BYTES = "image_bytes"
Arrays = Mapping[str, np.ndarray]

_LONGEST_SIDE = 65_535  # As in JPEG. A thread of an image would fill the memory when it is widened.


def write_saved_model(folder: Path, pipeline: Pipeline, takes_files: bool) -> None:
    """Unless it `takes_files`, the default signature takes tensors like the other."""
    module, network = tf.Module(), pipeline.network
    with tf.device("CPU"):  # Not saved; it only keeps the export off a GPU that is training.
        module.weights = {name: tf.Variable(x, name=name) for name, x in network.values.items()}

    def computed(inputs: Tensors) -> Tensors:
        values = {name: variable.read_value() for name, variable in module.weights.items()}
        return pipeline.run(inputs, values)

    specs = pipeline.specs(pipeline.batch)
    once = tf.function(computed, input_signature=[specs], autograph=False)
    shapes = once.get_concrete_function().structured_outputs
    rows = {name: tf.TensorSpec(t.shape[1:], t.dtype) for name, t in shapes.items()}

    def each_alone(function: Callable[[Tensors], Tensors], inputs: Tensors, gives: Any) -> Tensors:
        def one(sample: Tensors) -> Tensors:
            return rows_of(function(rows_of(sample, None)), 0)

        return dict(tf.map_fn(one, inputs, fn_output_signature=gives, parallel_iterations=1))

    def run(inputs: Tensors) -> Tensors:
        return each_alone(once, inputs, rows) if pipeline.batch else dict(once(inputs))

    def placed(pictures: tf.Tensor) -> Tensors:
        longest = tf.reduce_max(tf.shape(pictures)[1:3])
        with requiring(
            pipeline.is_tiled or longest <= _LONGEST_SIDE, f"a side is over {_LONGEST_SIDE} pixels"
        ):
            return pipeline.placed(tf.identity(pictures))

    def decoded(files: Tensors) -> Tensors:
        return placed(decode_picture(files[IMAGE_BYTES][0], pipeline.pixel_scale)[None])

    def from_files(**inputs: tf.Tensor) -> Tensors:
        files = {IMAGE_BYTES: inputs.pop(IMAGE_BYTES)}
        if pipeline.is_tiled:  # Pictures of different sizes make no batch.
            return pipeline.exported(each_alone(lambda one: run(decoded(one)), files, rows))
        gives = {n: spec for n, spec in pipeline.specs().items() if n in ("image", ORIGINAL_SIZE)}
        gives = {name: tf.TensorSpec(spec.shape[1:], spec.dtype) for name, spec in gives.items()}
        return pipeline.exported(run(inputs | dict(each_alone(decoded, files, gives))))

    def from_pictures(**inputs: tf.Tensor) -> Tensors:
        return run(inputs | dict(placed(inputs["image"])))

    def from_tensors(**inputs: tf.Tensor) -> Tensors:
        # A signature does not check shapes, and an inner node's error would name no input.
        checked = {name: tf.ensure_shape(rows, rows.shape, name) for name, rows in inputs.items()}
        return pipeline.exported(run(pipeline.presized(checked)))

    given = pipeline.specs()
    signatures = {SIZED_TENSOR: _traced(from_tensors, given)} if ORIGINAL_SIZE in given else {}
    given = {name: spec for name, spec in given.items() if name != ORIGINAL_SIZE}
    signatures |= dict.fromkeys((DEFAULT, TENSOR), _traced(from_tensors, given))
    if pipeline.takes_pictures:
        image = given.pop("image")
        signatures[PICTURE] = _traced(
            from_pictures, given | {"image": tf.TensorSpec([None] * 4, image.dtype)}
        )
    if takes_files:
        signatures[DEFAULT] = _traced(
            from_files, given | {IMAGE_BYTES: tf.TensorSpec([None], tf.string)}
        )
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    tf.saved_model.save(module, str(folder), signatures, options)


def _traced(function: Callable[..., Tensors], specs: Mapping[str, tf.TensorSpec]) -> Any:
    named = {name: tf.TensorSpec(spec.shape, spec.dtype, name) for name, spec in specs.items()}
    return tf.function(function, autograph=False).get_concrete_function(**named)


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
        self.close = weakref.finalize(self, self._session.close)
        with quiet(), self._session.graph.as_default():
            loader = SavedModelLoader(str(folder))
            onednn.restate_saved_graph(loader.get_meta_graph_def_from_tags(["serve"]).graph_def)
            meta_graph = loader.load(self._session, ["serve"])
        self.signatures = {
            name: signature
            for name, signature in meta_graph.signature_def.items()
            if not name.startswith("__")  # TensorFlow's own, for starting up.
        }

    def inputs(self, signature: str) -> dict[str, tf.TensorSpec]:
        """Describes one row of each."""
        tensors = self.signatures[signature].inputs.items()
        return {n: tf.TensorSpec(tf.TensorShape(t.tensor_shape)[1:], t.dtype) for n, t in tensors}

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
