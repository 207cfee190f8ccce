"""Pretrained networks that other models build on. `Backbone` is public."""

from towers.models.backbones.joined import Backbone, FeatureMap

__all__ = ["Backbone", "FeatureMap"]
