"""All that an export computes: the run's framing around its bare network."""

from __future__ import annotations

import tensorflow as tf

from towers.data.geometry.frames import FRAME
from towers.data.geometry.pixel_ops import to_unit, with_channels
from towers.data.geometry.roles import PADDING
from towers.data.source import Sample
from towers.data.splits.held_out import PART
from towers.engine.graph import Plan
from towers.errors import UserError
from towers.exporting.network import build_network
from towers.exporting.probes import prepares_as_usual
from towers.inference.framing import Framing
from towers.runs.job import Job
from towers.tasks.base import Arrays, Metrics, Tensors
from towers.tasks.defect.guard.limits import CAUSE

ORIGINAL_SIZE = "original_size"
AS_TAKEN = -1  # As an original size, it says that nobody has resized the picture.
THRESHOLD = "threshold"  # An input of a pipeline that is still open to a trial.


class Pipeline:
    """`placed`, `presized` and `either` make the inputs of `run` from what a client has.

    For a trial, it takes the threshold and the picture's part as well, each as one number.
    `outputs` names what `run` returns for every client. The model's own maps or logits come too.
    """

    def __init__(
        self,
        job: Job,
        plan: Plan,
        calibration: Metrics,
        example: Sample,
        weights: Arrays,
        is_trial: bool = False,
    ) -> None:
        self._job, self._framing, self._is_framed = (
            job,
            Framing(job, calibration),
            bool(job.task.maps),
        )
        self.pixel_scale, self.is_tiled = job.facts.pixel_scale, bool(job.settings.tile)
        self._own = (*job.task.predictions, *job.task.maps)
        self.outputs: list[str] = []
        self.network = build_network(plan, self._chosen, weights, knows_parts=is_trial)
        self._calibration = calibration
        self.trial_specs = (
            {THRESHOLD: tf.TensorSpec([]), PART: tf.TensorSpec([], tf.int64)} if is_trial else {}
        )
        self.batch = None if self.is_tiled else self.network.batch
        self.takes_pictures = "image" in self.network.inputs and (
            self._is_framed or prepares_as_usual(job.task, example, job.facts.image_size)
        )
        if self.is_tiled and (further := sorted(set(self.network.inputs) - {"image", PART})):
            raise UserError(
                f"An export with tiles takes only images, but the model reads {further}."
            )

    def specs(self, batch: int | None = None) -> dict[str, tf.TensorSpec]:
        """Describes the inputs of `run`."""
        shapes = {name: (t.shape[1:], t.dtype) for name, t in self.network.inputs.items()}
        if self._is_framed:
            image = self._job.facts.inputs["image"].tensor
            shapes["image"] = (
                [None, None, image.shape[2]] if self.is_tiled else image.shape,
                image.dtype,
            )
            shapes |= {} if self.is_tiled else {ORIGINAL_SIZE: ([2], tf.int32)}
            shapes.pop(PADDING, None)
            shapes.pop(PART, None)
        return {
            name: tf.TensorSpec([batch, *shape], dtype) for name, (shape, dtype) in shapes.items()
        }

    def placed(self, pictures: tf.Tensor) -> Tensors:
        """Takes pictures of any one size, with the camera's own values."""
        images, sizes = self._framing.place(to_unit(pictures, self.pixel_scale.value_range))
        return {"image": images} | ({ORIGINAL_SIZE: sizes} if ORIGINAL_SIZE in self.specs() else {})

    def presized(self, inputs: Tensors) -> Tensors:
        """Takes images of the input's size. Without original sizes, their pictures were typical."""
        if "image" not in inputs:
            return inputs
        found = {"image": to_unit(inputs["image"], self.pixel_scale.value_range)}
        if ORIGINAL_SIZE in self.specs():  # One row may serve the whole batch.
            unknown = tf.zeros([tf.shape(inputs["image"])[0], 2], tf.int32)
            found[ORIGINAL_SIZE] = unknown + inputs.get(ORIGINAL_SIZE, 0)
        return {**inputs, **found}

    def either(self, inputs: Tensors) -> Tensors:
        """Takes pictures of any size. Those of the input's very size are as for `presized`."""
        if not self.takes_pictures:
            return self.presized(inputs)
        pictures, spec = inputs["image"], self.specs(self.batch)["image"]
        if self.is_tiled:
            return {**inputs, **self.placed(pictures)}
        is_presized = tf.reduce_all(tf.equal(tf.shape(pictures)[1:3], spec.shape[1:3]))
        if ORIGINAL_SIZE in inputs:  # At a scale of 1, a picture is its own size by default.
            least = 1 if self._job.settings.scale == 1 else 0
            is_presized &= tf.reduce_min(inputs[ORIGINAL_SIZE]) >= least

        def presized() -> tf.Tensor:
            return with_channels(self.presized({"image": pictures})["image"], spec.shape[3])

        image = tf.cond(is_presized, presized, lambda: self.placed(pictures)["image"])
        found = {"image": tf.reshape(image, [self.batch or -1, *spec.shape[1:]])}
        if ORIGINAL_SIZE in self.specs():  # Outside the branches, where OpenVINO can lose them.
            shape, is_given = tf.shape(pictures), tf.cast(is_presized, tf.int32)
            sizes = is_given * inputs.get(ORIGINAL_SIZE, 0) + (1 - is_given) * shape[None, 1:3]
            found[ORIGINAL_SIZE] = tf.zeros([shape[0], 2], tf.int32) + sizes
        return {**inputs, **found}

    def run(self, inputs: Tensors, weights: Tensors) -> Tensors:
        def network(seen: Tensors) -> Tensors:
            part = (
                {PART: tf.fill(tf.shape(seen["image"])[:1], inputs[PART])}
                if self.trial_specs
                else {}
            )
            return self.network.apply({**inputs, **seen, **part}, weights)

        if not self._is_framed:
            return network({})
        shape = tf.shape(images := inputs["image"])
        sizes = tf.tile(shape[None, 1:3], [shape[0], 1]) if self.is_tiled else inputs[ORIGINAL_SIZE]
        cut = {THRESHOLD: inputs[THRESHOLD]} if self.trial_specs else {}
        found = Framing(self._job, self._calibration | cut).around(
            network, self.network.outputs, images, sizes
        )
        return self._framing.outputs(found, self.network.outputs)

    def exported(self, found: Tensors) -> Tensors:
        return {name: found[name] for name in self.outputs}

    def _chosen(self, predictions: Tensors) -> Tensors:
        own = {name: rows for name, rows in predictions.items() if name in self._own}
        found = predictions
        if self._is_framed:  # Only to learn the outputs' names.
            found = self._framing.after(
                own | {FRAME: tf.ones([1, 4]), CAUSE: tf.constant([0])}, None
            )
        outputs = self._framing.outputs(found)
        self.outputs = list(outputs)
        return own if self._is_framed else own | outputs
