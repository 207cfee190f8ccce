"""Tasks own what depends on the kind of problem: targets, metrics, thresholds and pictures."""

from towers.config.fields import refuse_unknown
from towers.model import Model
from towers.tasks.base import Task
from towers.tasks.classification import Classification
from towers.tasks.defect.detection import DefectDetection
from towers.tasks.segmentation import Segmentation

_BUILT_IN = {task.kind: task for task in (Classification, DefectDetection, Segmentation)}


def task_of(model: Model) -> Task:
    if isinstance(model.task, Task):
        return model.task
    refuse_unknown([model.task], [*_BUILT_IN, "an instance of towers.Task"], "task")
    return _BUILT_IN[model.task]()
