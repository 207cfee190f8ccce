"""The shards that a run takes unasked, so that `--num_gpus` changes no bit of it on a CPU.

A run that has chosen them stores `shard_threads`. Unlike shards that the user gives, they step
aside wherever they would stand in the way.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence

from towers.cluster.hardware import chosen_shards_apply
from towers.config.settings import Layer, Settings
from towers.internals.cpu import usable_cores
from towers.model import Model
from towers.stage import Stage

_SHARDS = 2  # Each further one is another copy of the graph to build.


def with_default_shards(
    settings: Settings, model: Model, layers: Sequence[Layer], stages: Iterable[Stage]
) -> Settings:
    """For a new run."""
    is_said = any("shards" in layer.run for layer in layers)
    # A subclass may mix samples, and would then learn something else from half a batch.
    is_asked = (vars(type(model)) | vars(model)).get("same_bits")
    if is_said or not (is_asked and chosen_shards_apply(settings)):
        return settings
    shards = min(_SHARDS, *(stage.batch_size for stage in stages))
    threads = settings.shard_threads or max(usable_cores() // shards, 1)
    return dataclasses.replace(settings, shards=shards, shard_threads=threads)
