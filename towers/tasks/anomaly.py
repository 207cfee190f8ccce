"""Defect detection by a model that has seen only good parts."""

from __future__ import annotations

from collections.abc import Sequence

from towers.tasks.base import Arrays, Figures
from towers.tasks.defect import DefectDetection
from towers.tasks.defect_advice import chance_warnings
from towers.tasks.false_alarms import calibration_for

FALSE_ALARM_RATE = 0.02
_USUAL_HIGHEST = 0.5  # The model scales its scores so, by each training image beside the others.


class AnomalyDetection(DefectDetection):
    """Its threshold needs no defect: it lets all but a stated share of good images pass."""

    def calibrate(self, records: Arrays, target_recall: float | None) -> Figures:
        if target_recall and records["label"].any():
            return super().calibrate(records, target_recall)
        fitted = self.calibrate_false_alarms(records, FALSE_ALARM_RATE)
        if target_recall:
            fitted.setdefault("warnings", []).append(
                "--target_recall has no effect, since the validation data has no defect. Set the "
                "threshold with --false_alarm_rate."
            )
        return fitted

    def calibrate_false_alarms(self, records: Arrays, rate: float) -> Figures:
        return calibration_for(records["score"][records["label"] == 0], rate, _USUAL_HIGHEST)

    def summarize(
        self, records: Arrays, calibration: Figures, class_names: Sequence[str]
    ) -> Figures:
        figures = super().summarize(records, calibration, class_names)
        return figures | {"warnings": chance_warnings(figures)}  # It learns no masks to advise on.
