"""The contract of a task."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import tensorflow as tf

from towers.config.settings import DECISION, Settings
from towers.data.geometry.resizing import Size, resize_classes, resize_image
from towers.data.io.problems import some
from towers.data.source import NO_LABEL, Dataset, Sample
from towers.errors import UserError
from towers.tasks.drawing import class_overlay
from towers.tasks.review import Case, Gallery, Headline, Histogram, Review, lowest

if TYPE_CHECKING:
    from towers.runs.facts import DataFacts

Arrays = Mapping[str, np.ndarray]
Tensors = Mapping[str, tf.Tensor]
Metrics = dict[str, Any]
Palette = Sequence[Sequence[int]]

_MOST_COLUMNS = 100  # For one prediction; anything larger is no matter for a spreadsheet.


class Judged(NamedTuple):
    """For each sample: its verdict, the name of its error or "" if it is right, and its score."""

    verdicts: np.ndarray
    errors: np.ndarray
    scores: np.ndarray


class Task:
    """On its own it reports just the model's losses and metrics, which suits any problem.

    A *calibration* is what is fitted on validation data and stored with the checkpoint, such as
    a threshold. In figures, "warnings" is a list of sentences for the user.
    """

    kind = ""  # Which built-in readers and synthetic data suit it.
    predictions: tuple[str, ...] = ()  # What the model must predict.
    key_metric = "loss"  # Picks the best checkpoint.
    maximize = False
    least_to_rank = 0  # With fewer validation samples of a class, the last checkpoint is the best.
    default_calibration: Mapping[str, Any] = {}  # Holds where none was fitted.
    # Predictions that are maps over the image. A task with any also finds "frame" among a
    # picture's predictions, which says where they lie on the original.
    maps: tuple[str, ...] = ()
    takes_unlabelled = False  # Whether training samples without a label are set apart for it.
    summed: tuple[str, ...] = ()  # Records that are too large to keep, and are added up instead.
    defect_columns: tuple[str, ...] = ()  # Without any, `predict` writes no defects.csv.

    def for_run(self, settings: Settings, kind_names: Sequence[str]) -> Self:
        """Returns this task with what a run says of it. Refuses settings that it has no use for."""
        for name in ("tile", "roi", "unlabelled_dir", *DECISION, "false_alarm_rate"):
            if getattr(settings, name) is not None:
                raise UserError(
                    f"--{name} applies only to models that detect defects. Leave it out."
                )
        return self

    def check_data(self, dataset: Dataset) -> None:
        """Raise UserError if training on this data cannot work."""

    def check_training_split(self, dataset: Dataset) -> list[str]:
        """Raise UserError if nothing can be learnt from it. Returns notes for the user."""
        return []

    def prepare(self, sample: Sample, size: Size) -> Sample:
        """Bring a sample that has an image to the model's input size."""
        resized = {"image": resize_image(sample["image"], size)}
        if "mask" in sample:
            resized["mask"] = resize_classes(sample["mask"], size)
        return sample | resized

    def measure(self, batch: Arrays, predictions: Arrays) -> dict[str, np.ndarray]:
        """Small per-sample records. Those of all batches are joined for the methods below.

        The record "loss", each sample's own, is added to them.
        """
        return {}

    def measure_picture(
        self, sample: Arrays, prediction: Arrays, outside: np.ndarray | None
    ) -> dict[str, np.ndarray]:
        """For a task with maps: more records, of one sample at its own size.

        `outside` is true for the pixels that the run's region of interest leaves out.
        """
        return {}

    def calibrate(self, records: Arrays, target_recall: float | None) -> Metrics:
        return {}

    def summarize(
        self, records: Arrays, calibration: Metrics, class_names: Sequence[str]
    ) -> Metrics:
        return {}

    def warnings_on(self, records: Arrays, calibration: Metrics, names: Sequence[str]) -> list[str]:
        """Names samples that deserve a look. A `calibration` has just been fitted on them."""
        return []

    def judged(
        self, records: Arrays, calibration: Metrics, class_names: Sequence[str]
    ) -> Judged | None:
        """For a task that gives each sample one verdict, which runs can then be compared by."""
        return None

    def doubtful_labels(
        self, records: Arrays, calibration: Metrics, groups: Sequence[str]
    ) -> list[int]:
        """For a task with maps: the rows whose label looks wrong, the most doubtful first."""
        return []

    def certainty(self, cells: Mapping[str, Any]) -> float | None:
        """Of one image's `columns`. The least certain images are the most worth labelling."""
        return None

    def doubt(self, validation: Metrics) -> str | None:
        """Why these figures are little better than chance, if they are. It bars an export."""
        return None

    def panels(self, sample: Arrays, prediction: Arrays, dataset: Dataset) -> list[np.ndarray]:
        """RGB pictures of one sample, of one height, to show side by side."""
        return []

    def review(self, records: Arrays, figures: Metrics, dataset: Dataset) -> Review:
        """What the report shows. By default, the samples with the highest loss are the worst."""
        losses = records["loss"]
        names = dict.fromkeys((self.key_metric, "loss", "samples"))
        cases = [Case(index, f"loss {losses[index]:.4g}") for index in lowest(-losses)]
        return Review(
            headlines=[Headline(name, figures[name]) for name in names if name in figures],
            charts=[Histogram("Losses", "Each sample's own.", axis="loss", groups={"": losses})],
            galleries=[Gallery("Worst samples", "Those with the highest loss.", cases)],
        )

    def decide(self, predictions: Tensors, calibration: Metrics) -> dict[str, tf.Tensor]:
        """For a task with maps: builds what follows from the predictions, and joins them.

        An evaluation gives no calibration, since it fits or applies that afterwards.
        """
        return {}

    def defects(self, prediction: Arrays) -> list[Sequence[Any]]:
        """One image's rows in defects.csv, each with a value for every one of `defect_columns`."""
        return []

    def columns(
        self, prediction: Arrays, calibration: Metrics, class_names: Sequence[str]
    ) -> dict[str, Any]:
        """One image's cells in predictions.csv. The values of a column "verdict" are counted."""
        return {
            "_".join(map(str, (name, *place))): _cell(value)
            for name, values in prediction.items()
            if np.size(values) <= _MOST_COLUMNS
            for place, value in np.ndenumerate(values)
        }

    def mask(self, prediction: Arrays, size: Size) -> np.ndarray | None:
        """The uint8 mask that `predict` writes for an image of this size, if there is one."""
        return None

    def overlay(self, image: np.ndarray, prediction: Arrays, palette: Palette) -> np.ndarray:
        """The RGB picture that `predict` writes beside a mask. `image` has its original size."""
        mask = self.mask(prediction, image.shape[:2])
        return image if mask is None else class_overlay(image, mask, palette)

    def exported(
        self, predictions: Tensors, calibration: Metrics, class_names: Sequence[str]
    ) -> dict[str, tf.Tensor]:
        """What an exported model returns, with one row a sample."""
        return dict(predictions)

    def about_outputs(self, predictions: Tensors, facts: DataFacts) -> dict[str, Any]:
        """Returns what an export's manifest says to explain those outputs."""
        return {}


def named(class_names: Sequence[str], count: int) -> list[str]:
    """A model may have more outputs than the data has classes. Those go by their numbers."""
    return [*class_names, *map(str, range(len(class_names), count))]


def _cell(value: Any) -> Any:
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def check_classes(dataset: Dataset) -> list[str]:
    names, present = dataset.class_names, set(dataset.train.labels.tolist())
    missing = [repr(name) for index, name in enumerate(names) if index not in present]
    if len(present) == 1:
        raise UserError(
            f"All training samples are of class {names[present.pop()]!r}. "
            f"Add samples of {some(missing) or 'a second class'}: a model needs two."
        )
    return [f"No training sample is of class {some(missing)}."] if missing else []


def check_labels(dataset: Dataset) -> None:
    if not dataset.class_names or (len(dataset.train) and (dataset.train.labels == NO_LABEL).all()):
        raise UserError(
            "This task needs one whole-number label a sample, but the labels are missing, floats "
            'or one-hot rows. Pass class indices, as "label" if there are masks too; or, for '
            "regression, set task = towers.Task()."
        )
    for split, source in dataset.splits.items():
        wrong = np.flatnonzero((source.labels < 0) | (source.labels >= len(dataset.class_names)))
        if len(wrong):
            raise UserError(
                f"Sample {source.names[wrong[0]]} in {split} has the label "
                f"{source.labels[wrong[0]]}. Labels must be class indices, from 0 to "
                f"{len(dataset.class_names) - 1}."
            )
