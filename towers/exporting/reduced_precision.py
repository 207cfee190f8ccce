"""Tries an ONNX export in bfloat16 on validation pictures, and fits its threshold again."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from towers.data.rows import concatenated
from towers.data.source import Source
from towers.data.splits.drawing import UNSEEN, VALIDATED
from towers.data.splits.held_out import NEW_PART, PART
from towers.data.splits.leaks import image_keys
from towers.errors import TrainingError, UserError
from towers.exporting.onnx_runtimes import fixed, runner
from towers.exporting.pipeline import THRESHOLD
from towers.exporting.versions import Manifest
from towers.inference.evaluator import evaluate_source
from towers.inference.predictor import Predictor
from towers.inference.scored_data import data_to_score
from towers.runs.checkpoints import CALIBRATED_ON, StageRecord
from towers.runs.job import Job
from towers.tasks.base import Arrays
from towers.tasks.defect.guard.limits import CAUSE
from towers.tasks.scores import errors_at, flagged_in, is_usable, lowest_flagged

_PICTURES_AN_ERROR = 200  # So many may have one more miss, and one more false alarm.
# Of the scores in both precisions. Among good parts alone, a refitted threshold hides any damage.
_LEAST_CORRELATION = 0.95


class PrecisionTrial:
    """It scores the pictures in float32 when it is made."""

    def __init__(
        self, predictor: Predictor, source: Source, record: StageRecord, backbones: Sequence[str]
    ) -> None:
        if not backbones:
            raise UserError(
                "--precision rounds a model's pretrained backbone, and this one has none."
            )
        self._scopes = [f"network/{scope}/" for scope in dict.fromkeys(backbones)]
        self._job, self._source = predictor.job, source
        self._evaluation = evaluate_source(predictor, source)
        self._exact = self._evaluation.records
        self._is_refitted = (
            CALIBRATED_ON not in record.calibration and self._job.settings.threshold is None
        )

    def settle(
        self, model: onnx.ModelProto, manifest: Manifest
    ) -> tuple[onnx.ModelProto, Manifest, str]:
        """Returns the finished model, its manifest, and a note on how its verdicts compare."""
        job, exact, calibration = self._job, self._exact, dict(manifest.calibration)
        found = self._records(model, manifest)
        if self._is_refitted:
            calibration |= job.task.calibrate(found, job.settings.target_recall)
            calibration.pop("warnings", None)
        before = flagged_in(exact, manifest.calibration[THRESHOLD])
        after = flagged_in(found, calibration[THRESHOLD])
        old, new = (errors_at(exact["label"], each) for each in (before, after))
        usable = is_usable(exact) & is_usable(found)
        likeness = np.corrcoef(exact["score"][usable], found["score"][usable])[0, 1]
        note = (
            f"In bfloat16, {np.sum(before != after)} of {len(after)} validation verdicts change: "
            f"{new['misses']} misses and {new['false_alarms']} false alarms, against "
            f"{old['misses']} and {old['false_alarms']}. The scores correlate at {likeness:.4f}."
        )
        worst = max(new[name] - old[name] for name in ("misses", "false_alarms"))
        if worst > len(after) // _PICTURES_AN_ERROR or not likeness >= _LEAST_CORRELATION:
            raise TrainingError(f"{note} So no version was written. Leave out --precision.")
        rounded = replace(self._evaluation, records=found)
        scores = rounded.sampled_scores(job.task, calibration, job.facts.class_names)
        manifest = replace(
            manifest, calibration=calibration, validation_scores=scores, in_bfloat16=self._scopes
        )
        return closed(model, calibration[THRESHOLD]), manifest, note

    def _records(self, model: onnx.ModelProto, manifest: Manifest) -> dict[str, np.ndarray]:
        """As in an evaluation, every picture has the regions that it would have if flagged."""
        model = fixed(model, {THRESHOLD: np.array(-1e38, np.float32)})
        run = runner(model, self._scopes, preprocessing=manifest.preprocessing)
        takes_parts = PART in [each.name for each in model.graph.input]

        def scored(index: int) -> Arrays:
            sample = self._source.get(index)
            image = self._job.facts.checked_picture(sample["image"])
            if span := self._job.facts.value_range:
                image = (span[0] + (span[1] - span[0]) * image).astype(np.float32)
            part = {PART: np.array(sample.get(PART, NEW_PART), np.int64)} if takes_parts else {}
            outputs = run({"image": image[None], **part})
            return {name: outputs[name] for name in ("score", CAUSE, "region_total")}

        # Only these bear on a verdict, so the other figures stay those of float32.
        found = dict(concatenated(map(scored, range(len(self._source)))))
        regions = np.column_stack([found.pop("region_total"), self._exact["regions"][:, 1:]])
        return {**self._exact, **found, "regions": regions}


def closed(model: onnx.ModelProto, threshold: float) -> onnx.ModelProto:
    """A trial's model as clients get it, to which every picture is new."""
    cut, part = np.array(lowest_flagged(threshold)), np.array(NEW_PART, np.int64)
    return fixed(model, {THRESHOLD: cut, PART: part})


def validation_pictures(job: Job, data: Any) -> Source:
    if not job.task.maps:
        raise UserError("--precision applies only to models that detect defects. Leave it out.")
    if job.settings.tile:
        raise UserError("--precision does not apply to a run with tiles. Leave it out.")
    advice = "Give the run's own data with its splits, as a folder or a towers.Dataset."
    if data is None and job.facts.from_python and not job.settings.data_dir:
        raise UserError(f"--precision needs the run's validation pictures. {advice}")
    _, split, source = data_to_score(job, data, "val")
    uses = job.folder.seen().uses_of(source)[np.array(image_keys(source)) != ""]
    if not (uses > UNSEEN if split == "val" else uses == VALIDATED).all():
        raise UserError(f"These are not the run's validation pictures. {advice}")
    return source
