"""Holds a user's transform to the contract, and lets one of Albumentations' be one."""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from towers.config.fields import takes
from towers.data.adapters.arrays import as_arrays
from towers.data.feeding.moment import Moment
from towers.data.geometry.roles import spatial_names
from towers.data.source import Sample
from towers.errors import UserError

Transform = Callable[[Sample, np.random.Generator], Sample]


ADDS_ALIKE = "A transform must add the same keys to every sample, with one shape and type each."


def own_transform(given: Any, now: Moment) -> Transform:
    is_albumentations = any(c.__module__.startswith("albumentations") for c in type(given).__mro__)
    transform = _Albumentations(given) if is_albumentations else given
    further = () if takes(2, transform) else (now,)
    name = getattr(given, "__name__", type(given).__name__)

    def checked(sample: Sample, rng: np.random.Generator) -> Sample:
        result = transform(
            {key: np.asarray(value, order="C") for key, value in sample.items()}, rng, *further
        )
        if not isinstance(result, Mapping) or not set(sample) <= set(result):
            raise UserError(
                f"The transform {name} must return the sample, with {', '.join(sample)}."
            )
        new = {key: _like(old, result[key], f"{name} turned {key}") for key, old in sample.items()}
        if "kind_mask" in new and _masks_agree(sample) and not _masks_agree(new):
            raise UserError(f"The transform {name} must change mask and kind_mask alike.")
        added = as_arrays({key: value for key, value in result.items() if key not in sample})
        return new | {key: np.array(value) for key, value in added.items()}

    return checked


def _masks_agree(sample: Sample) -> bool:
    """They differ from the start where a defect's kind is unknown."""
    return np.array_equal(sample["kind_mask"] > 0, sample["mask"] > 0)


def _like(old: np.ndarray, value: Any, what: str) -> np.ndarray:
    """NumPy widens types freely, so that is undone. Floats are no bytes, whose scale differs."""
    new = np.asarray(value, object if old.dtype == object else None)
    new = new[..., None] if old.shape == (*new.shape, 1) else new  # OpenCV drops a lone channel.
    if new.shape == old.shape and (old.dtype.kind == "f" or new.dtype.kind != "f"):
        cast = new.astype(old.dtype, copy=False)
        if old.dtype.kind == "f" or cast is new or (cast == new).all():
            return cast
    raise UserError(
        f"The transform {what} from {old.dtype}{list(old.shape)} into "
        f"{new.dtype}{list(new.shape)}. Keep each array's shape, and clip it to its type."
    )


class _Albumentations:
    """It keeps its generator inside, so each thread seeds a copy of its own for every sample."""

    def __init__(self, transform: Any) -> None:
        self._transform, self._threads = transform, threading.local()

    def __call__(self, sample: Sample, rng: np.random.Generator) -> Sample:
        from albumentations import Compose

        if not (names := spatial_names(sample)):
            raise UserError(f"Albumentations needs an 'image', but a sample has {list(sample)}.")
        if not hasattr(self._threads, "transform"):
            own = copy.deepcopy(self._transform)
            own = self._threads.transform = own if isinstance(own, Compose) else Compose([own])
            # As masks, the others move with the image but keep their values.
            others = set(names) - {"image", *own.additional_targets}
            own.add_targets(dict.fromkeys(others, "mask"))
        self._threads.transform.set_random_seed(int(rng.integers(2**32)))
        given = {
            n: sample[n].view(np.uint8) if sample[n].dtype == bool else sample[n] for n in names
        }
        moved = self._threads.transform(**given)
        return sample | {name: moved[name] for name in names}
