"""A job: a model with resolved settings, for training it or for using a trained run."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import tensorflow as tf

from towers.config.fields import refuse_unknown
from towers.config.settings import (
    FORMAT_VERSION,
    Settings,
)
from towers.data.adapters.tf_datasets import Stream
from towers.data.feeding.augmentation import load_size
from towers.data.feeding.loader import Loader
from towers.data.feeding.pipeline import TrainingBatches
from towers.data.feeding.streamed import StreamedBatches
from towers.data.geometry.roi import Roi
from towers.data.source import Source
from towers.engine.graph import Plan
from towers.engine.placement import Placement
from towers.errors import UserError
from towers.inference.framing import Framing
from towers.model import Model
from towers.runs import inputs
from towers.runs.checkpoints import Metadata
from towers.runs.folder import RunFolder
from towers.runs.precision import exact_inputs
from towers.runs.training_state import has_trained
from towers.stage import Stage
from towers.tasks import Task, task_of
from towers.tasks.base import Metrics
from towers.tasks.defect.detection import DefectDetection
from towers.tasks.defect.guard.limits import Limits

_MOST_BATCH_BYTES = 4 << 30


@dataclass(frozen=True, kw_only=True)
class Job:
    settings: Settings
    model: Model
    stages: dict[str, Stage]
    facts: inputs.DataFacts
    folder: RunFolder
    placement: Placement
    roi: Roi | None = None
    _exact: dict[str, frozenset[str]] = dataclasses.field(default_factory=dict)  # By stage.

    @property
    def task(self) -> Task:
        task = task_of(self.model)
        if isinstance(task, DefectDetection):
            return task.for_run(self.facts.kind_names, self.settings.min_area or 0)
        return task

    @property
    def limits(self) -> Limits | None:
        """Of the frames that a defect model can judge."""
        if not (isinstance(self.task, DefectDetection) and self.facts.image_shape):
            return None
        white = 255 if self.facts.inputs["image"]["dtype"] == "uint8" else 1
        return self.facts.usable or Limits(span=(0, white))

    @property
    def framing(self) -> Framing:
        return Framing(self.settings.scale, self.settings.tile, self.roi, self.limits)

    @property
    def picture_size(self) -> tuple[int, int]:
        """That of a typical picture. A run that did not note it takes its input's."""
        height, width = (self.facts.picture_size or self.facts.inputs["image"]["shape"])[:2]
        return height, width

    @property
    def set_by_hand(self) -> Metrics:
        """What the settings lay over a checkpoint's calibration, which stays as it was fitted."""
        threshold, min_area = self.settings.threshold, self.settings.min_area
        cut = {} if threshold is None else {"threshold": threshold, "threshold_source": "by hand"}
        return cut | ({"min_area": min_area} if min_area else {})

    def calibration(self, marker: Metadata) -> Metrics:
        return {**self.task.default_calibration, **marker.record.calibration, **self.set_by_hand}

    def plan(self, stage: Stage, training: bool = False, marker: Metadata | None = None) -> Plan:
        """With a `marker`, the model can ask what has been trained."""
        version = marker.began_in if marker else FORMAT_VERSION
        plan = Plan(
            model=self.model,
            stage=stage,
            inputs=self._specs(stage, training, version),
            num_classes=len(self.facts.class_names),
            num_kinds=len(self.facts.kind_names),
            placement=self.placement,
            accumulate=self.settings.accumulate,
            precision=self.settings.precision,
            xla=self.settings.xla,
            seed=self.settings.seed,
            has_trained=lambda scope: has_trained(marker, self.stages, scope) if marker else None,
            run_version=version,
        )
        if stage.name not in self._exact:
            self._exact[stage.name] = exact_inputs(plan)
        return dataclasses.replace(plan, exact=self._exact[stage.name])

    def moving(self, run_version: int | None) -> list[str]:
        """The arrays that augmentation moves. An old run keeps to the two that it began with."""
        return [
            name for name in self.facts.spatial if run_version != 1 or name in ("image", "mask")
        ]

    def loader(self, source: Source) -> Loader:
        shape, scale = self.facts.image_shape, self.settings.scale
        loader = inputs.make_loader(
            source, self.task, shape, self.facts.spatial, scale=scale, roi=self._input_roi
        )
        self.facts.check_fits(loader.example)
        return loader

    def batches(self, source: Source, plan: Plan) -> TrainingBatches:
        stage, shape, budget = plan.stage, self.facts.image_shape, self.settings.cache_gb
        loaded = shape and (*load_size(shape[:2], stage), shape[2])
        if self.settings.tile:  # The pictures that windows are cut from are kept instead.
            budget = 0
        moving = self.moving(plan.run_version)
        scale = self.settings.scale
        if scale and shape and loaded:
            scale *= loaded[0] / shape[0]
        loader = inputs.make_loader(
            source, self.task, loaded, moving, budget, scale=scale, roi=self._input_roi
        )
        kind = StreamedBatches if isinstance(source, Stream) else TrainingBatches
        fixed = set(self.facts.spatial) - set(moving)
        return kind(loader, stage, plan.slicing, plan.seed, shape and shape[:2], fixed)

    @property
    def _input_roi(self) -> Roi | None:
        """A tile has had its own part of the mask applied when it was cut."""
        return None if self.settings.tile else self.roi

    def check_batches_fit(self) -> None:
        """Or a slip of the finger would take memory until the system ends the process."""
        for stage in self.running_stages():
            specs = self._specs(stage, True, FORMAT_VERSION).values()
            sample = sum(spec.shape.num_elements() * spec.dtype.size for spec in specs)
            if (size := sample * stage.batch_size / self.placement.host.count) > _MOST_BATCH_BYTES:
                raise UserError(
                    f"The inputs of one batch of stage {stage.name} would take {size / 2**30:,.0f} "
                    f"GB on a host, and the limit is {_MOST_BATCH_BYTES >> 30}. Lower --batch_size "
                    "or --image_size."
                )

    def _specs(self, stage: Stage, training: bool, version: int) -> dict[str, tf.TensorSpec]:
        specs = {name: self.facts.spec(name) for name in self.facts.inputs}
        for name in self.moving(version) if training and stage.window else ():
            shape = specs[name].shape.as_list()
            window = [min(sides) for sides in zip(stage.window or (), shape, strict=False)]
            specs[name] = tf.TensorSpec([*window, *shape[2:]], specs[name].dtype)
        return specs

    def running_stages(self) -> list[Stage]:
        return [
            self.stages[name] for name in running_names(self.settings, list(self.stages.values()))
        ]


def running_names(settings: Settings, stages: Sequence[Stage]) -> list[str]:
    refuse_unknown([settings.stage], [*(stage.name for stage in stages), "all"], "stage")
    if settings.stage != "all":
        return [settings.stage]
    return [stage.name for stage in stages if not stage.optional]
