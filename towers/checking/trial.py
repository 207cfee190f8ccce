"""A model with its data and its first weights, as a run would begin. It writes nothing."""

from __future__ import annotations

import dataclasses
import functools
import tempfile
from collections.abc import Sequence
from typing import Any

from towers.cluster.hardware import cluster_hosts
from towers.config.inspection import with_windows
from towers.config.references import refuse_work_on_import
from towers.config.resolution import ModelLike, new_job
from towers.config.settings import Layer
from towers.data.source import Sample, Subset
from towers.engine.graph import Plan
from towers.engine.variables import State
from towers.errors import UserError
from towers.runs.checkpoints import Metadata, StageRecord
from towers.runs.folder import RunFolder
from towers.stage import Stage
from towers.training.feedback import Feedback
from towers.training.first_weights import first_weights


class Trial:
    """With the `model_dir` of a run, it has that run's settings and its last checkpoint."""

    def __init__(self, model: ModelLike, data: Any, layers: Sequence[Layer]) -> None:
        refuse_work_on_import()
        if len(cluster_hosts()[0]) > 1:
            raise UserError("Run this on one host alone: TF_CONFIG or Slurm names several.")
        run = layers[-1].run.get("model_dir")
        with tempfile.TemporaryDirectory() as empty:  # So that no stored run lends its settings.
            place = Layer({"model_dir": RunFolder.existing(run).path if run else empty})
            job, self.dataset = new_job(model, [*layers[:-1], place, layers[-1]], data)
        self.marker: Metadata | None
        self.marker, self._stored = job.folder.checkpoints.load() if run else (None, {})
        windowed = with_windows(self.dataset, job.settings.tile, job.roi, 0)
        self.job = dataclasses.replace(job, unlabelled=windowed.unlabelled)
        self.source = windowed.train

    @functools.cached_property
    def given(self) -> State:
        """The variables that are not drawn."""
        return self._stored or first_weights(self.job, self.dataset.train)[0]

    @property
    def stage(self) -> Stage:
        """The one that was asked for or else the first, as it takes its first step."""
        return self.job.running_stages()[0].for_images(self.job.facts.image_shape)

    def length(self, stage: Stage) -> int:
        return stage.length_on(len(self.source))

    def batch(self, plan: Plan, step: int = 0) -> tuple[Sample, float]:
        """What training feeds at that step, counted from 0, and the stage's progress there."""
        source, stage = self.source, plan.stage
        # A stream's head stands in for it, since each reading needs the same samples.
        batches = self.job.batches(
            Subset(source, range(len(source))) if source.is_stream else source, plan
        )
        record = self.marker and self.marker.stages.get(stage.name)
        record = record or StageRecord(self.length(self.job.stages[stage.name]))
        now = Feedback(batches, stage, record, self._stored).now
        return batches(step, now), min(step / record.length, 1.0)
