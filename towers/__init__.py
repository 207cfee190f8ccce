"""Tower-gradient training on TensorFlow: the same result on any number of devices.

The names in `__all__` and in `towers.layers` are the public surface; the rest may change.
"""

import os
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

from towers.internals.cpu import configure_tensorflow
from towers.internals.quiet import import_quietly

# TensorFlow reads these once, when it is first imported.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
os.environ.setdefault("GCS_READ_CACHE_BLOCK_SIZE_MB", "0")  # Or each read fetches 64 MiB.
configure_tensorflow()
# slim raises these for its layers, and its users can do nothing about them.
warnings.filterwarnings("ignore", message=r"`(layer\.apply|tf\.layers\.flatten)` is deprecated")

# In a checkout, models/ and data/ lie beside this package instead of inside it.
if not (Path(__file__).parent / "data").is_dir():
    __path__.append(str(Path(__file__).parent.parent))

if TYPE_CHECKING:
    from towers.api import calibrate, compare, crossval, evaluate, export, load, predict, train
    from towers.checking import check, debug, gradients, summary
    from towers.context import Context
    from towers.data.layouts.layout import Layout
    from towers.data.source import Dataset, Source
    from towers.engine.devices import assign_to_device
    from towers.engine.gradients import average_gradients
    from towers.errors import TrainingError, UserError
    from towers.keras_model import KerasModel
    from towers.model import Model
    from towers.optim.rule import Rule
    from towers.outputs import Loss, Outputs
    from towers.stage import Collect, Stage, Turn
    from towers.tasks.base import Task
    from towers.training.hook import Hook

__version__ = "0.2.0"
# Imported on first use, so that `towers --help` does not wait for TensorFlow.
_MODULES = {
    "api": ("train", "evaluate", "predict", "load", "crossval", "compare", "calibrate", "export"),
    "checking": ("check", "debug", "gradients", "summary"),
    "context": ("Context",),
    "data.layouts.layout": ("Layout",),
    "data.source": ("Dataset", "Source"),
    "engine.devices": ("assign_to_device",),
    "errors": ("TrainingError", "UserError"),
    "engine.gradients": ("average_gradients",),
    "keras_model": ("KerasModel",),
    "model": ("Model",),
    "outputs": ("Loss", "Outputs"),
    "optim.rule": ("Rule",),
    "stage": ("Collect", "Stage", "Turn"),
    "training.hook": ("Hook",),
    "tasks.base": ("Task",),
}
__all__ = sorted(name for names in _MODULES.values() for name in names)


def __getattr__(name: str) -> Any:
    if name == "layers":
        return import_quietly("towers.layers")
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_quietly(f"towers.{module}"), name)
    raise AttributeError(f"module 'towers' has no attribute {name!r}")
