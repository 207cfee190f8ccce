"""A Keras 3 model as a `Model`: each tower calls it statelessly, on the tower's own variables."""

from __future__ import annotations

import contextlib
import random
import re
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar

import keras
import numpy as np
import tensorflow as tf

from towers.context import Context
from towers.data.source import IGNORE_INDEX
from towers.errors import UserError
from towers.internals.keras_names import FROZEN, all_layers, eager_logits
from towers.model import Model
from towers.outputs import Loss, Outputs

_PASS_THROUGH = ("Identity", "Cast", "Reshape", "Squeeze")
_DRAWS_A_LAYER = 2**16  # A seed generator counts up with each draw; this keeps two of them apart.


class KerasModel(Model):
    """Give it a built Keras model, or subclass it and write `build`.

    A run starts from the weights of `network`, and `towers.train` puts the trained ones back.

    `preprocess` takes images of 0 to 255, as each `keras.applications.*.preprocess_input` does;
    without it they stay in [0, 1]. `loss` is a Keras loss, its name, or a function of targets and
    outputs that gives one row a sample; without it, cross-entropy. A subclass may define either
    as a method.
    """

    preprocess: ClassVar[Any] = None
    loss: ClassVar[Any] = None

    weights_seed: int = 0  # Of the initial weights that `build` draws.
    architecture: str = ""  # Set from the network, so that no other one resumes its run.

    def __init__(
        self,
        network: keras.Model | None = None,
        *,
        preprocess: Callable[[tf.Tensor], tf.Tensor] | None = None,
        loss: Any = None,
        task: Any = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        given = {"preprocess": preprocess, "loss": loss, "task": task}
        vars(self).update({name: value for name, value in given.items() if value is not None})
        if keras.backend.backend() != "tensorflow":
            raise UserError("KerasModel needs Keras on TensorFlow. Set KERAS_BACKEND=tensorflow.")
        with contextlib.ExitStack() as stack:
            # Keras seeds its initialisers from Python's generator, and all hosts must start equal.
            stack.callback(random.setstate, random.getstate())
            random.seed(self.weights_seed)
            self.network = self.build() if network is None else network
        if not isinstance(self.network, keras.Model) or not self.network.built:
            raise UserError(
                "KerasModel needs a built keras.Model. Start it with keras.Input, or call it once."
            )
        self._weights = _named_weights(self.network)
        shapes = [(name, tuple(weight.shape)) for name, weight in self._weights.items()]
        kinds = [
            (type(layer).__name__, getattr(getattr(layer, "activation", None), "__name__", ""))
            for layer in all_layers(self.network)
        ]
        self.architecture = f"{zlib.crc32(repr((shapes, kinds)).encode()):08x}"

    def build(self) -> keras.Model:
        """Make the Keras model. With this method, commands can open a run from its folder alone."""
        raise UserError(
            "This KerasModel has no Keras model. Open its run with towers.evaluate(model_dir, "
            "model=towers.KerasModel(network)), or subclass KerasModel and write build()."
        )

    def inputs(self, batch: Mapping[str, tf.Tensor], context: Context) -> Any:
        """What the Keras model is called on: the batch's "image", or else its "features"."""
        if "image" not in batch:
            return batch["features"]
        images, wanted = tf.cast(batch["image"], tf.float32), self._image_shape()
        if images.shape[-1] == 1 and wanted[-1] == 3:
            images = tf.tile(images, [1, 1, 1, 3])
        if not images.shape[1:].is_compatible_with(wanted):
            raise UserError(
                f"The Keras model takes images of shape {wanted}, but they are {images.shape[1:]}. "
                "Change its Input, or --image_size."
            )
        if self.preprocess is not None:
            return self.preprocess(images * 255)
        if context.training:
            context.notice(
                "The Keras model gets 8-bit images as 0 to 1. If it expects another range, as "
                "keras.applications do, give KerasModel a `preprocess`."
            )
        return images

    def outputs(self, result: Any, batch: Mapping[str, tf.Tensor], context: Context) -> Outputs:
        """Losses and predictions, from what the Keras model returned."""
        if not tf.is_tensor(result):
            raise UserError("The Keras model has several outputs. Override KerasModel.outputs.")
        per_pixel = self.task == "segmentation"
        targets, weights = batch["mask" if per_pixel else "label"], None
        if per_pixel:
            weights = tf.not_equal(targets, IGNORE_INDEX)
            targets = tf.where(weights, tf.cast(targets, tf.int64), 0)
        predictions = {"output": result}
        if self.loss is None or isinstance(self.task, str):
            predictions = {"logits": _logits(result, context.num_classes)}
        if self.loss is None:
            values = tf.nn.sparse_softmax_cross_entropy_with_logits(targets, predictions["logits"])
        else:
            loss = keras.losses.get(self.loss)
            # Calling a Loss would take the mean over this tower's samples.
            values = (loss.call if isinstance(loss, keras.Loss) else loss)(targets, result)
        return Outputs(losses={"objective": Loss(values, weights)}, predictions=predictions)

    def tower(self, batch: Mapping[str, tf.Tensor], context: Context) -> Outputs:
        network, inputs = self.network, self.inputs(batch, context)
        values = self._tower_values(context)
        fixed = network.non_trainable_variables
        with self._fit_for_graph(context):
            result, new_values, penalties = network.stateless_call(
                [values[id(variable)] for variable in network.trainable_variables],
                [values[id(variable)] for variable in fixed],
                inputs,
                training=context.training,
                return_losses=True,
            )
        if context.training:
            names = {id(weight): name for name, weight in self._weights.items()}
            for variable, new in zip(fixed, new_values, strict=True):
                if new is not values[id(variable)]:
                    _carry_over(names.get(id(variable)), values[id(variable)], new, context)
            self._add_penalties(penalties, context)
        return self.outputs(result, batch, context)

    def image_size(self, typical: tuple[int, int]) -> tuple[int, int]:
        height, width, _ = self._image_shape()
        return height or typical[0], width or typical[1]

    def initial_weights(self) -> Mapping[str, np.ndarray]:
        if any(weight.constraint is not None for weight in self.network.trainable_weights):
            raise UserError(
                "The Keras model has weight constraints, which training would not apply. "
                "Remove them, or have the layer constrain the value that it uses."
            )
        return {name: weight.numpy() for name, weight in self._weights.items()}

    def on_trained(self, weights: Mapping[str, np.ndarray]) -> None:
        for name, weight in self._weights.items():
            weight.assign(weights[name])

    def _image_shape(self) -> tuple[int | None, ...]:
        shape = getattr(self.network, "input_shape", None)  # A subclassed model has none.
        return shape[1:] if isinstance(shape, tuple) and len(shape) == 4 else (None, None, None)

    def _tower_values(self, context: Context) -> dict[int, tf.Tensor]:
        """A value for each Keras variable, by its id."""
        trainable = set(map(id, self.network.trainable_variables))
        values = {
            id(weight): tf.compat.v1.get_variable(
                name, tuple(weight.shape), weight.dtype, trainable=id(weight) in trainable
            )
            for name, weight in self._weights.items()
        }
        # The rest are seeds. Taken from a sample's key, they are new on each step and tower, and
        # a resumed run draws the same.
        for index, seed in enumerate(self.network.variables):
            if id(seed) not in values:
                state = tf.stack([context.keys[0], index * _DRAWS_A_LAYER])
                values[id(seed)] = tf.cast(state, seed.dtype)
        return values

    @contextlib.contextmanager
    def _fit_for_graph(self, context: Context) -> Iterator[None]:
        """Change the layers for one call: no eager tensors, and no batch norm outside the stage."""
        frozen = {id(weight) for name, weight in self._weights.items() if not context.trains(name)}
        layers = all_layers(self.network)
        regularizers = [layer.activity_regularizer for layer in layers]
        regularizers += [weight.regularizer for weight in self._weights.values()]
        is_on_gpu = "GPU" in tf.constant(0).device.upper()
        with contextlib.ExitStack() as stack:
            for part in (*layers, *regularizers):
                fields = getattr(part, "__dict__", {})
                # Normalization and L1 keep such tensors, which a graph cannot capture.
                changes = {
                    name: tf.constant(value.numpy())
                    for name, value in fields.items()
                    if isinstance(value, tf.Tensor) and not tf.is_symbolic_tensor(value)
                }
                is_batch_norm = isinstance(part, keras.layers.BatchNormalization)
                if is_batch_norm and id(part.moving_mean) in frozen:
                    changes |= FROZEN
                if "use_cudnn" in fields and not is_on_gpu:  # Keras asks only if there is a GPU.
                    changes["use_cudnn"] = False
                stack.callback(fields.update, {name: fields[name] for name in changes})
                fields.update(changes)
            yield

    def _add_penalties(self, penalties: list[tf.Tensor], context: Context) -> None:
        """The engine weights them by the tower's share of the batch, so they count once."""
        penalties = list(dict.fromkeys(penalties))
        for penalty in penalties:
            tf.compat.v1.add_to_collection(tf.compat.v1.GraphKeys.REGULARIZATION_LOSSES, penalty)
        trainable = self.network.trainable_weights
        if len(penalties) > sum(weight.regularizer is not None for weight in trainable):
            context.notice(
                "Keras add_loss terms are averaged over towers. That is exact for a mean over "
                "samples, such as an activity regulariser; others depend on the number of towers.",
                depends_on_towers=True,
            )
        if any(weight.constraint is not None for weight in trainable):
            context.notice("The Keras model's weight constraints are not applied.")
        if context.dtype in (tf.bfloat16, tf.float16):
            context.notice("A Keras model computes by its own dtype policy, not by --precision.")


def _carry_over(name: str | None, old: tf.Tensor, new: tf.Tensor, context: Context) -> None:
    """Handle state that a call changed: a weight, or a seed, which has no name."""
    if name is None:
        context.notice(
            "Keras's Dropout and other random layers draw per tower, so the result depends on the "
            "number of towers.",
            depends_on_towers=True,
        )
        return
    context.update(old, new)
    context.notice(
        "Keras's BatchNormalization and other layers with state see one tower's samples, so the "
        "result depends on the number of towers. Frozen with trainable=False, they do not.",
        depends_on_towers=True,
    )


def _logits(result: tf.Tensor, classes: int) -> tf.Tensor:
    """The outputs before any final softmax or sigmoid; a single column becomes two classes."""
    columns = result.shape[-1]
    if max(columns, 2) < classes:
        raise UserError(
            f"The Keras model has {columns} outputs, but the data has {classes} classes. Give its "
            "last layer one unit a class."
        )
    logits = tf.cast(
        eager_logits(result) if tf.executing_eagerly() else _before(result), tf.float32
    )
    return tf.concat([tf.zeros_like(logits), logits], -1) if columns == 1 else logits


def _before(result: tf.Tensor) -> tf.Tensor:
    last = result.op
    while last.type in _PASS_THROUGH:
        last = last.inputs[0].op
    is_squashed = last.type in ("Softmax", "Sigmoid")
    return tf.reshape(last.inputs[0], tf.shape(result)) if is_squashed else result


def _named_weights(network: keras.Model) -> dict[str, keras.Variable]:
    """By path from the model's top, such as `dense_1/kernel`. A shared weight is named once."""
    found: dict[int, tuple[str, keras.Variable]] = {}

    def visit(layer: keras.Layer, scope: str) -> None:
        taken: set[str] = set()
        for child in layer.layers if isinstance(layer, keras.Model) else ():
            if child.weights:
                visit(child, f"{scope}{_stable_name(child, taken)}/")
        for weight in layer.weights:
            if id(weight) not in found:
                found[id(weight)] = scope + _stable_name(weight, taken), weight

    visit(network, "")
    return dict(found.values())


def _stable_name(item: keras.Layer | keras.Variable, taken: set[str]) -> str:
    """Keras numbers unnamed layers through the whole process; this numbers them in their parent."""
    given = re.sub(r"[^A-Za-z0-9_.-]", "_", item.name)
    stem = re.sub(r"_\d+$", "", given)
    if not stem.replace("_", "").endswith(type(item).__name__.replace("_", "").lower()):
        stem = given
    name, number = stem, 0
    while name in taken:
        number += 1
        name = f"{stem}_{number}"
    taken.add(name)
    return name
