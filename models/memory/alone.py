"""A detector that has only its memory of good parts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf

from towers import Context, Outputs, Source, Stage
from towers.models.backbones.joined import Backbone
from towers.models.memory import Memory, Tensors


class MemoryAlone:
    def __init__(self, backbone: Backbone, size: int) -> None:
        self._backbone, self._memory = backbone, Memory(size)

    def stages(self) -> Sequence[Stage]:
        return self._memory.stages()

    def suit(self, source: Source) -> None:
        self._memory.suit(source)

    def weights(self) -> Mapping[str, np.ndarray]:
        return self._backbone.weights()

    def tower(self, batch: Tensors, context: Context) -> Outputs:
        patches = self._backbone.patches(self._backbone.features(batch, context))
        cells, peak, collected = self._memory.evidence(patches, batch, context)
        mask, score = tf.sigmoid(cells[..., 0]), tf.sigmoid(peak)
        return Outputs({"distance": score}, {"score": score, "mask": mask, **collected})
