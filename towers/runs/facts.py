"""What a run keeps of its data in run.json, so that it can be used without the data."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Annotated, Any

import numpy as np
import tensorflow as tf
from pydantic import Field

from towers.data.geometry.resizing import Size, with_channels
from towers.data.geometry.roles import spatial_names
from towers.data.io.pixels import PixelScale, Range
from towers.data.source import Sample
from towers.errors import UserError
from towers.runs.documents import Count
from towers.tasks.defect.guard.limits import Limits

_Byte = Annotated[int, Field(ge=0, le=255)]
_Sides = tuple[Count, Count]


@dataclass(frozen=True)
class Spec:
    """The type and the shape of one of a prepared sample's arrays."""

    dtype: str
    shape: tuple[Count, ...]

    def __post_init__(self) -> None:
        if math.prod(self.tensor.shape) > 2**32:
            raise ValueError(f"an input cannot have the shape {self.shape}")

    @property
    def tensor(self) -> tf.TensorSpec:
        return tf.TensorSpec(self.shape, np.dtype(self.dtype))

    def blank(self) -> np.ndarray:
        return np.full(self.shape, b"" if self.dtype == "object" else 0, self.dtype)


@dataclass(frozen=True, kw_only=True)
class Conventions:
    """Where a run differs from one that starts today. Only `migrations/` sets any of these."""

    top_bits: bool = False  # Files of any depth are cut to 8 bits.
    binary_masks: bool = False  # Every marked pixel is a defect: none has a kind, or is ignored.
    stored_white: bool = False  # A deep TIFF that says "white is zero" is not inverted.
    moving: tuple[str, ...] | None = None  # The only arrays that augmentation moves.
    outer_norms: bool = False  # A `slim.arg_scope`'s normaliser reaches into built-in backbones.
    options: dict[str, Any] = field(default_factory=dict)  # The model's, whatever its code says.


@dataclass(frozen=True, kw_only=True)
class DataFacts:
    name: str
    synthetic: bool
    from_python: bool  # Given as arrays or objects, so no command can open it again.
    fingerprint: str
    class_names: list[str]
    palette: list[tuple[_Byte, _Byte, _Byte]]
    inputs: Annotated[dict[str, Spec], Field(min_length=1)]
    unlabelled: str = ""  # The fingerprint of the samples without a label.
    kind_names: list[str] = field(default_factory=list)  # Of defects, if several.
    picture_size: _Sides | None = None  # The typical height and width, before resizing.
    picture_sizes: tuple[_Sides, _Sides] | None = None  # The least and the most, for defects.
    value_range: Range | None = None  # The values of its files that become 0 and 1.
    takes_bytes: bool = True  # Whether it was trained on 8-bit files.
    stores_split: bool = True  # Otherwise a split.csv in its folder is the user's own.
    usable: Limits | None = None  # What a defect model has learnt of the frames that it can judge.
    conventions: Conventions = field(default_factory=Conventions)
    surveyed: dict[str, Any] = field(default_factory=dict)  # What `Model.survey` gave.

    def __post_init__(self) -> None:
        if (shape := self.image_shape) is not None and (len(shape) != 3 or 0 in shape):
            raise ValueError(f"the image cannot have the shape {shape}")

    @property
    def pixel_scale(self) -> PixelScale:
        return PixelScale(self.value_range, self.takes_bytes, self.conventions.top_bits)

    @property
    def image_shape(self) -> tuple[int, ...] | None:
        return self.inputs["image"].shape if "image" in self.inputs else None

    @property
    def image_size(self) -> Size:
        return self.inputs["image"].shape[0], self.inputs["image"].shape[1]

    @property
    def typical_size(self) -> Size:
        """A run that has not noted that of its pictures takes its input's."""
        return self.picture_size or self.image_size

    @property
    def spatial(self) -> list[str]:
        return spatial_names(self.blanks())

    def blanks(self) -> Sample:
        return {name: spec.blank() for name, spec in self.inputs.items()}

    def check_fits(self, sample: Sample) -> None:
        for name in set(sample) & set(self.inputs):
            self._check(name, sample[name], sample[name].shape)

    def checked_picture(self, image: np.ndarray) -> np.ndarray:
        """Returns a picture of any size in the type of the input, with an axis of channels."""
        image, spec = np.atleast_3d(image), self.inputs["image"]
        if image.ndim != 3 or not image.size:
            raise UserError(f"A picture must be [height, width, channels], not {image.shape}.")
        with_channels(image[:1, :1].astype(np.float32), spec.shape[2])  # Raises if it cannot be.
        self._check("image", image, spec.shape)
        return image.astype(spec.dtype, copy=False)

    def _check(self, name: str, value: np.ndarray, shape: tuple[int, ...]) -> None:
        """Bytes become [0, 1] on the tower and floats do not, so one cannot stand for the other."""
        spec = self.inputs[name]
        if name == "image" and self.value_range and not 0 <= value.min() <= value.max() <= 1:
            raise UserError(
                "The run takes the values {!r} to {!r} of its files as 0 to 1, and arrays are "
                "never rescaled. Pass files, or scale the arrays like that. towers.load takes a "
                "camera's own values.".format(*self.value_range)
            )
        is_rescaled = name == "image" and (value.dtype == np.uint8) != (spec.dtype == "uint8")
        if is_rescaled or shape != spec.shape:
            raise UserError(
                f"This data's {name!r} is {value.dtype} {list(value.shape)} a sample, but the "
                f"training data's is {spec.dtype} {list(spec.shape)}. Convert it to that, and pad "
                "samples of different lengths to one."
            )
