"""The contract between a network and the engine."""

from __future__ import annotations

import inspect
import typing
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from towers.config.fields import check_limits, convert, refuse_unknown, types_of
from towers.errors import UserError
from towers.stage import Stage

if TYPE_CHECKING:
    import numpy as np
    import tensorflow as tf

    from towers.context import Context
    from towers.data.scan.sizes import Sizes
    from towers.data.source import Dataset, Source
    from towers.outputs import Outputs


class Model:
    """A network that knows no device. Only `tower` must be written.

    A subclass's annotated attributes are its options, set with `--set key=value` or as keywords.
    `Annotated[int, {"least": 1, "most": 512}]` gives one limits.
    """

    # "classification", "segmentation", "defect", or a Task of your own.
    task: ClassVar[Any] = "classification"
    # Such a model trains and validates on good parts. It keeps a split that has no training defect.
    learns_from_good_only: ClassVar[bool] = False
    # Such a model can judge a training picture as if it were new, given batch["part_number"]. It
    # is validated on all of them, and so needs no validation split.
    holds_out: ClassVar[bool] = False
    # Such a model gets batch["part_number"] too, but is validated only on a validation split.
    numbers_parts: ClassVar[bool] = False
    # A new run on CPU towers then takes shards, and has the same bits on any number of towers.
    same_bits: ClassVar[bool] = False
    # Any other loss that no stage trains is taken for a mistake.
    spare_losses: ClassVar[tuple[str, ...]] = ()
    # Settings, as in a settings file, that replace the defaults on the built-in synthetic data.
    demo: ClassVar[Mapping[str, Any]] = {}

    def __init__(self, **options: Any) -> None:
        kinds = self._option_types()
        refuse_unknown(options, kinds, f"option of {type(self).__name__}")
        annotations = typing.get_type_hints(type(self), include_extras=True)
        for name, value in options.items():
            setattr(self, name, convert(name, value, kinds[name]))
            for limits in getattr(annotations[name], "__metadata__", ()):
                if isinstance(limits, Mapping) and value is not None:
                    check_limits(name, getattr(self, name), limits)
        if missing := [name for name in kinds if not hasattr(self, name)]:
            raise UserError(f"The option {missing[0]} has no default. Pass --set {missing[0]}=...")

    def tower(self, batch: Mapping[str, tf.Tensor], context: Context) -> Outputs:
        """Build the network on a slice of the batch, with variables from slim or `get_variable`."""
        raise NotImplementedError(f"{type(self).__name__} must define tower(self, batch, context).")

    def stages(self) -> Sequence[Stage]:
        """The stages, in the order in which they are trained."""
        return [Stage("train")]

    def survey(self, source: Source) -> dict[str, Any]:
        """What the training data decides about the model, as JSON. A new run stores it."""
        return {}

    def settle(self, surveyed: Mapping[str, Any]) -> None:
        """Receives the run's survey. It is empty until the data has been read."""

    def stages_for(self, source: Source, size: tuple[int, int] | None) -> Sequence[Stage]:
        """The same stages, with defaults that suit these training samples at this input size."""
        return self.stages()

    def image_size(self, typical: tuple[int, int]) -> tuple[int, int]:
        """The default input height and width, given those typical of the data."""
        return typical

    def image_scale(self, sizes: Sizes) -> float | None:
        """The default factor that resizes images in their shape. None leaves it to `image_size`."""
        return None

    def read_data(self, data_dir: str | None) -> Dataset | None:
        """The model's own data reader. None leaves it to the built-in ones."""
        return None

    def initial_weights(self) -> Mapping[str, np.ndarray]:
        """Values by variable name that a new run starts from; not asked for again after that."""
        return {}

    def on_trained(self, weights: Mapping[str, np.ndarray]) -> None:
        """Receives the weights that evaluation uses, when `towers.train` ends."""

    @property
    def options(self) -> dict[str, Any]:
        return {name: getattr(self, name, None) for name in self._option_types()}

    @classmethod
    def _option_types(cls) -> dict[str, Any]:
        return {
            name: kind
            for name, kind in types_of(cls).items()
            if typing.get_origin(kind) is not ClassVar
            and not name.startswith("_")
            and name not in inspect.get_annotations(Model)
        }
