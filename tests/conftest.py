import gc
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import Phase, settings

import towers  # noqa: F401  Quiets TensorFlow before any test imports it.

# Or importing them would reach out to their makers.
os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "NO_ALBUMENTATIONS_UPDATE": "1"}
# The record of trusted code belongs to these tests and the processes that they start.
_state = tempfile.TemporaryDirectory(prefix="towergrad-state-")
os.environ["XDG_STATE_HOME"] = _state.name

# Building a graph makes many objects that all stay alive, and the collector would scan them often.
gc.set_threshold(20_000)

# Explaining a failure traces every line, which takes longer than a test may.
_phases = set(Phase) - {Phase.explain}
settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=25, database=None, phases=_phases
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def real_data():
    """The folder with the public data sets."""
    folder = os.environ.get("TOWERGRAD_DATA", "")
    if not os.path.isdir(folder):
        pytest.skip("TOWERGRAD_DATA names no folder")
    return Path(folder)
