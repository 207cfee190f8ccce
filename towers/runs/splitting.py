"""A run's splits and value range: drawn and measured once, and taken from its folder after that."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from towers.config.settings import Settings
from towers.data.adapters.tf_datasets import Stream
from towers.data.io import storage
from towers.data.layouts import Remembered
from towers.data.scan.scaling import measure_scale, scaled
from towers.data.source import Dataset, Source
from towers.data.splits.drawing import TEST_FRACTION, split_dataset, split_warnings, take_fold
from towers.data.splits.few_masks import with_few_masks
from towers.data.splits.folds import read_folds
from towers.data.splits.held_out import Numbered
from towers.data.splits.pooling import pooled
from towers.data.splits.unlabelled import with_unlabelled
from towers.errors import UserError
from towers.model import Model
from towers.runs.folder import RunFolder
from towers.runs.migrations.lost_manifest import LostManifest
from towers.runs.migrations.lost_split import find_split
from towers.runs.split_list import Comparison, Row, compare
from towers.runs.updating import continued
from towers.tasks import Task, task_of

_FEW = 50  # Fewer pictures all train. A test of them would tell less than holding each out does.


def remembered(folder: RunFolder, settings: Settings, task: Task) -> Remembered | None:
    """Returns what the run knows of how its files were read."""
    if manifest := folder.manifest():
        return manifest

    def is_own(dataset: Dataset) -> bool:
        if list(dataset.class_names) != folder.facts().class_names:
            return False
        if rows := folder.split():
            return not compare(dataset, rows).differences()
        return _found_again(dataset, settings, folder, from_python=False) is not None

    return LostManifest(task.kind, folder.seen().checksums, is_own)


def to_survey(dataset: Dataset, settings: Settings) -> tuple[Source, bool]:
    """What a new run may train on, before anything is drawn; and whether it is an update."""
    if settings.folds_file and settings.fold is not None and not dataset.train.is_stream:
        folds = read_folds(settings.folds_file, dataset.reading)
        return take_fold(pooled(dataset), folds, settings.fold, [])[0], False
    updated = continued(dataset, settings)
    return (updated or dataset).train, updated is not None


def for_training(
    dataset: Dataset, settings: Settings, model: Model, from_python: bool, resumed: RunFolder | None
) -> tuple[Dataset, bool]:
    """The data as training sees it, and whether its splits are those that `resumed` stores."""
    stored, task = None, task_of(model)
    if resumed and (rows := resumed.split()):
        stored = _resumed(dataset, settings, resumed.path, rows)
    elif resumed:
        stored = _found_again(dataset, settings, resumed, from_python)
    origin = None if resumed or not settings.init_from else RunFolder.existing(settings.init_from)
    can_only_test = dataset.reading.good_only and dataset.train.labels.any()
    is_scarce = model.holds_out and len(dataset.train) < _FEW and not can_only_test
    updated = origin and continued(dataset, settings, dataset.reading.good_only)
    without_test = from_python or is_scarce or updated is not None
    dataset = stored or _drawn(updated or dataset, settings, without_test, origin)
    scale = resumed.facts().pixel_scale if resumed else measure_scale(dataset, settings.value_range)
    dataset = scaled(dataset, scale)
    task.check_data(dataset)
    if not dataset.reading.good_only:
        dataset = noting(dataset, *task.check_training_split(dataset))
    dataset = _with_few_masks(dataset, settings)
    dataset = with_unlabelled(dataset, settings.unlabelled_dir)
    if model.holds_out or model.numbers_parts:
        dataset = numbered(dataset, settings, model.holds_out)
    return dataset, stored is not None


def numbered(dataset: Dataset, settings: Settings, validates: bool = True) -> Dataset:
    """For a model that holds parts out."""
    if isinstance(dataset.train, Stream) and not dataset.train.is_whole:
        raise UserError("This model goes over all its data several times, so the data must end.")
    train = Numbered(dataset.train, settings.seed_of_splits, validates)
    dataset = replace(dataset, train=train)
    note = "Warning: all good pictures show one part, so expect false alarms on others. Add some."
    return noting(dataset, note) if train.has_one_good_part else dataset


def for_scoring(
    dataset: Dataset, settings: Settings, folder: RunFolder, from_python: bool, is_in_place: bool
) -> tuple[Dataset, bool]:
    """The data, and whether it is the run's own. Then it has the run's splits, wherever it lies.

    `is_in_place` tells that the data lies where the run was trained on it.
    """
    if rows := folder.split():
        own = _stored(dataset, compare(dataset, rows), is_in_place)
    else:
        own = _found_again(dataset, settings, folder, from_python)
    result = scaled(own or dataset, folder.facts().pixel_scale, is_own=own is not None)
    return _with_few_masks(result, settings) if own else result, own is not None


def _drawn(
    dataset: Dataset,
    settings: Settings,
    without_test: bool,
    origin: RunFolder | None = None,
    folds: bool = True,
    evens: bool = True,
) -> Dataset:
    """If `without_test`, the data has only a test split that it brings. `origin` gives weights."""
    is_stream = dataset.train.is_stream
    if is_stream and (settings.folds_file or settings.max_masks is not None):
        raise UserError("A streamed tf.data.Dataset has no folds, and takes no max_masks.")
    return split_dataset(
        dataset,
        seed=settings.seed_of_splits,
        val_fraction=0 if is_stream else settings.val_fraction,
        folds_file=settings.folds_file if folds else None,
        fold=settings.fold if folds else None,
        evens=evens,
        test_fraction=0 if without_test or is_stream else TEST_FRACTION,
        uses=origin.seen().uses_of if origin and not is_stream else None,
    )


def _resumed(dataset: Dataset, settings: Settings, path: str, rows: list[Row]) -> Dataset | None:
    comparison = compare(dataset, rows)
    if differences := comparison.differences():
        if dataset.findings is None:
            return None  # There are no files to name. Its fingerprint has it refused.
        if not (settings.skip_bad and comparison.is_mostly_same):
            way_on = (
                "Restore those images with their masks and labels, or add --skip_bad to go on "
                "with the unchanged ones. "
            )
            advice = (
                "To train on the data as it is now, use another --model_dir; --init_from carries "
                "the weights over."
            )
            lines = [f"The data is not what {path} was trained on:", *differences]
            raise UserError("\n  ".join(lines) + f"\n{way_on * comparison.is_mostly_same}{advice}")
    stored = comparison.applied_to(dataset, keeps_changed=False)
    if not len(stored.train):
        raise UserError(f"None of the samples that {path} was trained on is left. Restore them.")
    _refuse_other_folds(stored, settings, path)
    left_out = [f"--skip_bad leaves out of the run's split {line}." for line in differences]
    return noting(stored, *left_out, *split_warnings(stored))


def _refuse_other_folds(stored: Dataset, settings: Settings, path: str) -> None:
    if not settings.folds_file or settings.fold is None or not storage.exists(settings.folds_file):
        return
    folds = read_folds(settings.folds_file, stored.reading)
    tested = take_fold(pooled(stored), folds, settings.fold, [])[1]
    own = stored.splits["test"].names
    # What the run of --init_from saw has left the fold.
    is_whole = bool(settings.init_from) or len(tested) == len(own)
    if not (is_whole and set(own) <= set(tested.names)):
        raise UserError(
            f"{settings.folds_file} gives fold {settings.fold} other samples than the run in "
            f"{path} has. Give the run's folds file and fold, or another --model_dir."
        )


def _stored(dataset: Dataset, comparison: Comparison, is_in_place: bool) -> Dataset | None:
    differences = comparison.differences()
    # Elsewhere, new images are what the user has come to score.
    is_other = comparison.added or not comparison.is_mostly_same
    if is_other and not (is_in_place and comparison.found):
        return None
    stored = comparison.applied_to(dataset, keeps_changed=True)
    if lost := {row.split for row in comparison.missing} - {*stored.splits, "train"}:
        if not is_in_place:
            return None
        differences.append(f"nothing is left of {' and '.join(sorted(lost))}")
    if differences:
        note = "The data has changed since training. The run keeps its split, without new samples"
        stored = noting(stored, f"{note}: {'; '.join(differences)}.")
    return noting(stored, *split_warnings(stored))


def _found_again(
    dataset: Dataset, settings: Settings, folder: RunFolder, from_python: bool
) -> Dataset | None:
    draw = partial(_drawn, settings=settings, without_test=from_python)
    return find_split(dataset, draw, folder.facts().fingerprint, folder.seen().checksums)


def _with_few_masks(dataset: Dataset, settings: Settings) -> Dataset:
    if settings.max_masks is None:
        return dataset
    return with_few_masks(dataset, settings.max_masks, settings.seed_of_splits)


def noting(dataset: Dataset, *notes: str) -> Dataset:
    return replace(dataset, notes=(*dataset.notes, *notes))
