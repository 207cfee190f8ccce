"""A job: a model with resolved settings, for training it or for using a trained run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import tensorflow as tf

from towers.config.fields import refuse_unknown
from towers.config.scopes import names_of
from towers.config.settings import (
    Settings,
)
from towers.data.feeding.augmentation import load_size
from towers.data.feeding.loader import Loader
from towers.data.feeding.pipeline import TrainingBatches
from towers.data.feeding.streamed import StreamedBatches
from towers.data.geometry.roi import Roi
from towers.data.source import Sample, Source, Subset
from towers.data.splits.held_out import NEW_PART, PART
from towers.data.splits.unlabelled import joined
from towers.engine.feature_store import FeatureStore
from towers.engine.graph import Plan
from towers.engine.placement import Placement
from towers.engine.slicing import Slicing
from towers.errors import UserError
from towers.model import Model
from towers.runs import inputs
from towers.runs.checkpoints import Metadata
from towers.runs.facts import DataFacts
from towers.runs.folder import RunFolder
from towers.runs.training_state import has_trained
from towers.stage import Stage
from towers.tasks import Task, task_of
from towers.tasks.base import Metrics
from towers.tasks.defect.guard.limits import Limits

_MOST_BATCH_BYTES = 4 << 30


@dataclass(frozen=True)
class Job:
    settings: Settings
    model: Model
    stages: dict[str, Stage]
    facts: DataFacts
    folder: RunFolder
    placement: Placement
    roi: Roi | None = None
    features: FeatureStore | None = None  # While it trains.
    trained_on: Source | None = None  # Likewise. A transform shows on these what it adds.
    unlabelled: Source | None = None

    def new_feature_store(self) -> FeatureStore:
        return FeatureStore(self.settings.feature_cache_gb * 2**30)

    @property
    def task(self) -> Task:
        return task_of(self.model).for_run(self.settings, self.facts.kind_names)

    @property
    def limits(self) -> Limits:
        """Of the frames that a defect model can judge."""
        white = 255 if self.facts.inputs["image"].dtype == "uint8" else 1
        return self.facts.usable or Limits(span=(0, white))

    @property
    def set_by_hand(self) -> Metrics:
        """What the settings lay over a checkpoint's calibration, which stays as it was fitted."""
        threshold = self.settings.threshold
        cut = {} if threshold is None else {"threshold": threshold, "threshold_source": "by hand"}
        return cut | {n: v for n in ("min_area", "pixel_size") if (v := getattr(self.settings, n))}

    def calibration(self, marker: Metadata) -> Metrics:
        return {**self.task.default_calibration, **marker.record.calibration, **self.set_by_hand}

    def plan(self, stage: Stage, training: bool = False, marker: Metadata | None = None) -> Plan:
        """With a `marker`, the model can ask what has been trained."""
        return Plan(
            model=self.model,
            stage=stage,
            stages=list(self.stages.values()),
            inputs=self._specs(stage, training) | (self._added(stage) if training else {}),
            num_classes=len(self.facts.class_names),
            num_kinds=len(self.facts.kind_names),
            placement=self.placement,
            accumulate=self.settings.accumulate,
            precision=self.settings.precision,
            xla=self.settings.xla,
            seed=self.settings.seed,
            has_trained=lambda scope: has_trained(marker, self.stages, scope) if marker else None,
            outer_norms=self.facts.conventions.outer_norms,
            # Without views, no augmented picture comes a second time.
            features=None if training and stage.augment and not stage.views else self.features,
        )

    @property
    def moving(self) -> list[str]:
        """The arrays that augmentation moves."""
        only = self.facts.conventions.moving
        return [name for name in self.facts.spatial if only is None or name in only]

    def preparation(self) -> Callable[[Sample], Sample]:
        shape, scale = self.facts.image_shape, self.settings.scale
        return self._preparation(shape, self.facts.spatial, scale)

    def _preparation(
        self, shape: Sequence[int] | None, spatial: Sequence[str], scale: float | None
    ) -> Callable[[Sample], Sample]:
        prepare = inputs.preparation(self.task, shape, spatial, scale, self._input_roi)
        unseen = {PART: np.array(NEW_PART, np.int64)} if PART in self.facts.inputs else {}
        return lambda sample: unseen | prepare(sample)

    def loader(self, source: Source) -> Loader:
        loader = Loader(source, self.preparation())
        self.facts.check_fits(loader.example)
        return loader

    def batches(self, source: Source, plan: Plan) -> TrainingBatches:
        if self.unlabelled and draws_unlabelled(plan.stage):
            source = joined(source, self.unlabelled)
        # With tiles, the pictures that windows are cut from are kept instead.
        cache = 0 if self.settings.tile else self.settings.cache_gb * 2**30
        return self._batches(source, plan.stage, plan.slicing, cache)

    def _batches(
        self, source: Source, stage: Stage, slicing: Slicing, cache: float
    ) -> TrainingBatches:
        shape, scale = self.facts.image_shape, self.settings.scale
        size = self.facts.image_size if shape else None
        if shape and size:
            shape = (*load_size(size, stage), shape[2])
            scale = scale and scale * (shape[0] / size[0])
        loader = Loader(source, self._preparation(shape, self.moving, scale), cache)
        kind = StreamedBatches if source.is_stream else TrainingBatches
        fixed = set(self.facts.spatial) - set(self.moving)
        return kind(loader, stage, slicing, self.settings.seed, size, fixed)

    def _added(self, stage: Stage) -> dict[str, tf.TensorSpec]:
        """The arrays that the stage's own transforms add to a sample."""
        if not (stage.own_transforms and self.trained_on):
            return {}
        plain = replace(stage, sampler=None, balance=False)
        batch = self._batches(Subset(self.trained_on, [0]), plain, Slicing(1), 0)(0)
        known = (*self.facts.inputs, "key", "view", "index", "real")
        return {n: tf.TensorSpec(x.shape[1:], x.dtype) for n, x in batch.items() if n not in known}

    @property
    def _input_roi(self) -> Roi | None:
        """A tile has had its own part of the mask applied when it was cut."""
        return None if self.settings.tile else self.roi

    def check_batches_fit(self) -> None:
        """Refuses a batch so large that the system would end the process for want of memory."""
        for stage in self.running_stages():
            specs = self._specs(stage, True).values()
            sample = sum(spec.shape.num_elements() * spec.dtype.size for spec in specs)
            if (size := sample * stage.batch_size / self.placement.host.count) > _MOST_BATCH_BYTES:
                raise UserError(
                    f"The inputs of one batch of stage {stage.name} would take {size / 2**30:,.0f} "
                    f"GB on a host, and the limit is {_MOST_BATCH_BYTES >> 30}. Lower --batch_size "
                    "or --image_size."
                )

    def _specs(self, stage: Stage, training: bool) -> dict[str, tf.TensorSpec]:
        specs = {name: spec.tensor for name, spec in self.facts.inputs.items()}
        for name in self.moving if training and stage.window else ():
            shape = specs[name].shape.as_list()
            window = [min(sides) for sides in zip(stage.window or (), shape, strict=False)]
            specs[name] = tf.TensorSpec([*window, *shape[2:]], specs[name].dtype)
        return specs

    def running_stages(self) -> list[Stage]:
        return [
            self.stages[name] for name in running_names(self.settings, list(self.stages.values()))
        ]


def draws_unlabelled(stage: Stage) -> bool:
    """They are of no class, so `balance` has no turn for them."""
    return bool(stage.sampler or not stage.balance)


def running_names(settings: Settings, stages: Sequence[Stage]) -> list[str]:
    refuse_unknown([settings.stage], [*(stage.name for stage in stages), "all"], "stage")
    if settings.stage == "all":
        return [stage.name for stage in stages if not stage.optional]
    names = [settings.stage]
    for stage in stages:
        if stage.follows and set(names_of(stage.needs)) & set(names):
            names.append(stage.name)
    return names
