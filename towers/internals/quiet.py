"""Imports without TensorFlow's C++ start-up lines, which ignore every log setting."""

from __future__ import annotations

import importlib
import os
import sys
import tempfile
from types import ModuleType


def import_quietly(name: str) -> ModuleType:
    """For a module that may load TensorFlow. What it prints is shown only if the import fails."""
    if "tensorflow" in sys.modules or name in sys.modules:
        return importlib.import_module(name)
    with tempfile.TemporaryFile() as noise:
        stderr = os.dup(2)
        os.dup2(noise.fileno(), 2)
        try:
            module = importlib.import_module(name)
            noise.truncate(0)
            return module
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
            noise.seek(0)
            sys.stderr.write(noise.read().decode(errors="replace"))
