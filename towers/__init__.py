"""Tower-gradient training on TensorFlow: the same result on any number of devices."""

import os
from pathlib import Path

# TensorFlow reads these once, when it is first imported.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")

# In a checkout, models/ and data/ lie beside this package instead of inside it.
_checkout = Path(__file__).parent.parent
if not (Path(__file__).parent / "data").is_dir():
    __path__.append(str(_checkout))
