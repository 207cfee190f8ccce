"""Imports without TensorFlow's C++ start-up lines, which ignore every log setting."""

from __future__ import annotations

import gc
import importlib
import os
import sys
import tempfile
from types import ModuleType

_KERAS_OPTIMIZERS = "keras.src.optimizers"


def import_quietly(name: str) -> ModuleType:
    """For a module that may load TensorFlow. What it prints is shown only if the import fails."""
    if "tensorflow" in sys.modules or name in sys.modules:
        return importlib.import_module(name)
    with tempfile.TemporaryFile() as noise:
        stderr = os.dup(2)
        os.dup2(noise.fileno(), 2)
        try:
            if name == "tensorflow":
                _import_tensorflow_alone()
            module = importlib.import_module(name)
            noise.truncate(0)
            return module
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
            noise.seek(0)
            sys.stderr.write(noise.read().decode(errors="replace"))


def _import_tensorflow_alone() -> None:
    """It would import Keras and all that this brings, only to load models that Keras has saved."""
    sys.modules.setdefault(_KERAS_OPTIMIZERS, None)  # type: ignore[arg-type]
    gc.disable()
    try:
        importlib.import_module("tensorflow")
    finally:
        gc.freeze()  # Its million objects stay, so no later collection need look at them.
        gc.enable()
        if sys.modules[_KERAS_OPTIMIZERS] is None:
            del sys.modules[_KERAS_OPTIMIZERS]
