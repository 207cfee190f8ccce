"""Defect detection by a model that has seen only good parts."""

from __future__ import annotations

from collections.abc import Sequence

from towers.tasks.base import Arrays, Metrics
from towers.tasks.defect.advice import chance_warnings
from towers.tasks.defect.detection import DefectDetection
from towers.tasks.defect.thresholds import FALSE_ALARM_RATE, Tail, Validated

# The model scales its scores to a usual highest of 0.5, by each training image beside the others.
_TAIL = Tail(length=0.1, weight=4, usual=0.5)


class AnomalyDetection(DefectDetection):
    """Its threshold needs no defect: it lets all but a stated share of good images pass."""

    def calibrate(self, records: Arrays, target_recall: float | None) -> Metrics:
        if target_recall and records["label"].any():
            return super().calibrate(records, target_recall)
        fitted = Validated(records).for_false_alarms(
            self.false_alarm_rate or FALSE_ALARM_RATE, _TAIL
        )
        if target_recall:
            fitted.setdefault("warnings", []).append(
                "--target_recall has no effect, since the validation data has no defect. Set the "
                "threshold with --false_alarm_rate."
            )
        return fitted

    def summarize(
        self, records: Arrays, calibration: Metrics, class_names: Sequence[str]
    ) -> Metrics:
        figures = super().summarize(records, calibration, class_names)
        return figures | {"warnings": chance_warnings(figures)}  # It learns no masks to advise on.
