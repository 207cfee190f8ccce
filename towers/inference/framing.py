"""The graph around a run's network: from a decoded picture to its input, and back to a verdict.

An export holds all of it in one piece. A run's `Predictor` builds the same parts, and runs the
network between them on its towers.
"""

from __future__ import annotations

from collections.abc import Callable, Collection

import tensorflow as tf

from towers.data.geometry.fitting import Fit, Stretch
from towers.data.geometry.frame_ops import spanning
from towers.data.geometry.frames import FRAME
from towers.data.geometry.pixel_ops import with_channels
from towers.data.geometry.roi_ops import RoiOps
from towers.data.geometry.tile_ops import Tiles
from towers.runs.job import Job
from towers.tasks.base import Metrics, Tensors
from towers.tasks.defect.guard.limits import CAUSE, CAUSES, OTHER_SCALE, OTHER_SHAPE
from towers.tasks.defect.guard.measures import lattice

_TILED_CELL = 8  # Pixels of a typical picture to one cell of its exported mask.


class Framing:
    """With an empty `calibration`, every usable picture gets the regions that it would have."""

    def __init__(self, job: Job, calibration: Metrics) -> None:
        self._job, self._task, self._calibration = job, job.task, calibration

    @property
    def geometry(self) -> Stretch | Tiles:
        settings, facts = self._job.settings, self._job.facts
        if settings.tile:
            return Tiles(settings.tile)
        sizes = facts.image_size, facts.typical_size, facts.picture_sizes
        return Fit(*sizes, scale=settings.scale) if settings.scale else Stretch(*sizes)

    def roi(self) -> RoiOps | None:
        """Adds the mask to the graph that is being built."""
        return RoiOps(self._job.roi) if self._job.roi else None

    def place(self, pictures: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Takes pictures of one size, whichever that is. Returns their images, and their sizes."""
        shape, channels = tf.shape(pictures), self._job.facts.inputs["image"].shape[2]
        images = self.geometry.place(with_channels(pictures, channels))
        return images, tf.tile(shape[None, 1:3], [shape[0], 1])

    def before(self, images: tf.Tensor, sizes: tf.Tensor, roi: RoiOps | None) -> Tensors:
        """Returns the network's inputs, each picture's frame, and why it may not be usable."""
        covered, frames = self.geometry.frames(sizes)
        inputs, sizes = self.geometry.inputs(images, covered, roi), tf.cast(frames[:, :2], tf.int32)
        cause = self._job.limits.causes(inputs["image"], covered, lattice(self._job.roi))
        cause = tf.where(roi.fits(sizes), cause, CAUSES.index(OTHER_SHAPE)) if roi else cause
        cause = tf.where(self.geometry.is_at_scale(sizes), cause, CAUSES.index(OTHER_SCALE))
        return {**inputs, FRAME: frames, CAUSE: cause}

    def after(self, predictions: Tensors, roi: RoiOps | None) -> dict[str, tf.Tensor]:
        """Takes them with their frame and cause. Clears what is not inspected, and decides."""
        found = dict(predictions)
        if roi:
            found |= {name: roi.cleared(found[name], found[FRAME]) for name in self._maps(found)}
        return found | self._task.decide(found, self._calibration)

    def around(
        self,
        network: Callable[[Tensors], Tensors],
        like: Tensors,
        images: tf.Tensor,
        sizes: tf.Tensor,
    ) -> dict[str, tf.Tensor]:
        """Joins `before`, the network and `after`. `like` has the shapes of its results."""
        seen, geometry = self.before(images, sizes, roi := self.roi()), self.geometry
        found = (
            geometry.predict(images, network, like, roi)
            if isinstance(geometry, Tiles)
            else network(seen)
        )
        return self.after({**found, FRAME: seen[FRAME], CAUSE: seen[CAUSE]}, roi)

    def outputs(self, found: Tensors, own: Collection[str] = ()) -> dict[str, tf.Tensor]:
        """Returns the task's outputs, and the model's `own` predictions that are named.

        A map among them covers just its picture, and has one size whatever the picture's is.
        """
        found, settings = dict(found), self._job.settings
        for name in self._maps(found) if settings.tile or settings.scale else ():
            grid = [-(-side // _TILED_CELL) for side in self._job.facts.typical_size]
            grid = grid if settings.tile else found[name].shape[1:3]
            found[name] = spanning(found[name], found[FRAME], grid)
        outputs = self._task.exported(found, self._calibration, self._job.facts.class_names)
        return {name: found[name] for name in own if name not in (FRAME, CAUSE)} | outputs

    def _maps(self, found: Tensors) -> list[str]:
        return [name for name in self._task.maps if name in found and found[name].shape.rank > 2]
