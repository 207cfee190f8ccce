"""PatchCore, which learns from good parts alone: a pretrained SegDecNet without its head."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from towers import Context, Model, Outputs, Source, Stage
from towers.data.scan.sizes import Sizes
from towers.models.backbones.joined import AUTO, Backbone
from towers.models.image_scale import scale_for, usual_size
from towers.models.memory.alone import MemoryAlone
from towers.models.patchcore.single_resnet import SingleResNet
from towers.tasks.defect.anomaly import AnomalyDetection


class PatchCore(Model):
    task = AnomalyDetection()
    learns_from_good_only = same_bits = True

    pretrained: str = AUTO  # Hugging Face names or safetensors files, between commas.
    backbones: tuple[str, ...] | None = None  # Their layouts, which the weights tell.
    resnet: str | None = None  # In their place, the layout in a run of version 3 or 4.
    memory: int = 4000  # How many patches it remembers for each backbone.

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._net: MemoryAlone | SingleResNet
        if self.resnet:
            self._net = SingleResNet(self.pretrained, self.resnet, self.memory)
            return
        backbone = Backbone(self.pretrained, self.backbones)
        self.pretrained, self.backbones = backbone.pretrained, backbone.layouts
        self._net = MemoryAlone(backbone, self.memory)
        vars(self)["holds_out"] = True

    def stages(self) -> Sequence[Stage]:
        return self._net.stages()

    def stages_for(self, source: Source, size: tuple[int, int] | None) -> Sequence[Stage]:
        self._net.suit(source)
        return self.stages()

    def image_size(self, typical: tuple[int, int]) -> tuple[int, int]:
        return usual_size(typical)

    def image_scale(self, sizes: Sizes) -> float | None:
        return scale_for(sizes)

    def initial_weights(self) -> Mapping[str, np.ndarray]:
        return self._net.weights()

    def tower(self, batch: Mapping[str, tf.Tensor], context: Context) -> Outputs:
        return self._net.tower(batch, context)
