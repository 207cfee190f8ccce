"""The versions that a result depends on."""

import contextlib
import platform
from importlib import metadata

import towers

_PACKAGES = ("tensorflow", "tf-slim", "keras", "numpy", "opencv-python-headless")


def versions() -> dict[str, str]:
    found = {"towergrad": towers.__version__, "python": platform.python_version()}
    for name in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found
