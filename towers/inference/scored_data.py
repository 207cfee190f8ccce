"""The samples that an evaluation scores. No test figure comes from a picture that training saw."""

from __future__ import annotations

from typing import Any

import numpy as np

from towers.config.fields import refuse_unknown
from towers.config.trust import refuse_untrusted
from towers.data.adapters.from_python import as_source
from towers.data.io import storage
from towers.data.io.problems import some
from towers.data.scan.scaling import scaled
from towers.data.source import Dataset, Source, Subset
from towers.data.splits.drawing import UNSEEN, fingerprint
from towers.data.splits.held_out import for_validation
from towers.data.splits.leaks import related
from towers.data.splits.pooling import pooled
from towers.errors import UserError
from towers.runs import inputs
from towers.runs.job import Job
from towers.runs.splitting import for_scoring, noting, numbered, remembered


def data_to_score(job: Job, data: Any, asked: str | None) -> tuple[Dataset, str, Source]:
    """The data with its notes, the name of the split, and the samples."""
    if data is not None and not isinstance(data, Dataset):
        return _arrays(job, as_source(data), asked)
    if data is None and job.facts.from_python and not job.settings.data_dir:
        raise UserError(
            f"{job.folder.path} was trained on data from Python. Pass --data_dir, or call "
            "towers.evaluate(model_dir, data)."
        )
    dataset, is_own = _read_again(job, data), False
    if asked == "all":
        dataset = scaled(dataset, job.facts.pixel_scale, is_own=False)
    else:
        is_in_place = data is None and _on_its_own_data(job)
        dataset, is_own = for_scoring(
            dataset, job.settings, job.folder, data is not None, is_in_place
        )
    # The parts get the numbers that training gave them only if all is as it was.
    holds_out = job.model.holds_out and is_own and fingerprint(dataset) == job.facts.fingerprint
    if holds_out and (asked == "val" or not (asked or "test" in dataset.splits)):
        note = "These are the training pictures, each judged by what has not seen its part."
        held_out = for_validation(numbered(dataset, job.settings))
        return noting(dataset, note), "val", held_out or dataset.train
    if job.model.holds_out and asked == "val" and "val" not in dataset.splits:
        raise UserError(
            "This run was validated on its training pictures, which takes all of them unchanged. "
            "Give that data, or another --split."
        )
    split = asked or next((name for name in ("test", "val") if name in dataset.splits), "all")
    refuse_unknown([split], [*dataset.splits, "all"], "split")
    source = pooled(dataset) if split == "all" else dataset.splits[split]
    if split == "val" and is_own:
        return dataset, split, Subset(source, np.flatnonzero(~related(source, dataset.train)))
    seen = seen_in(job, source, dataset if is_own else None)
    if asked not in (None, "test"):
        return _flattered(dataset, seen), split, source
    dataset, source = without(seen, dataset, source, split)
    return dataset, split, source


def all_pictures(job: Job, data: Any = None) -> tuple[Dataset, Source]:
    """Returns the data, and all of its samples, whether the run has seen them or not."""
    if data is not None and not isinstance(data, Dataset):
        dataset = Dataset(
            train=as_source(data), class_names=tuple(job.facts.class_names), name="arrays"
        )
    else:
        dataset = scaled(_read_again(job, data), job.facts.pixel_scale, is_own=False)
    job.task.check_data(dataset)
    return dataset, pooled(dataset)


def on_known_groups(job: Job, source: Source) -> list[str]:
    """In other data, the same name may or may not mean the same part."""
    trained = {row.group for row in job.folder.split() if row.split == "train"} - {*source.names}
    if not (shared := sorted(trained & set(source.groups))):
        return []
    return [
        f"Warning: {job.folder.path} trained on groups called {some(shared, 3)}, as some of these "
        "are. If they are the same parts, remove them, since they flatter the result."
    ]


def seen_in(job: Job, source: Source, own: Dataset | None = None) -> np.ndarray:
    """In the run's `own` data, other pictures of a part that it saw count as seen too."""
    seen = job.folder.seen().uses_of(source) != UNSEEN
    return np.asarray(seen | related(source, own.train, own.val) if own else seen)


def without(
    seen: np.ndarray, dataset: Dataset, source: Source, split: str
) -> tuple[Dataset, Source]:
    """Other inputs than pictures stay, since those may well repeat in honest data."""
    if not seen.any() or "image" not in source.get(0):
        return _flattered(dataset, seen), source
    if seen.all():
        raise UserError(
            f"Training or validation saw all {len(source)} of these images, so they cannot test "
            f"the run. Give new ones, or pass --split {'val' if split == 'val' else 'all'}."
        )
    names = some([source.names[index] for index in np.flatnonzero(seen)], 3)
    note = f"Left out {seen.sum()} of {len(seen)} images, since training or validation saw them"
    return noting(dataset, f"{note}: {names}."), Subset(source, np.flatnonzero(~seen))


def _arrays(job: Job, source: Source, asked: str | None) -> tuple[Dataset, str, Source]:
    dataset = Dataset(train=source, class_names=tuple(job.facts.class_names), name="arrays")
    job.task.check_data(dataset)
    seen = seen_in(job, source)
    if asked == "all" or seen.all():  # The training arrays themselves give a training figure.
        return _flattered(dataset, seen), "all" if asked == "all" else "train", source
    dataset, source = without(seen, dataset, source, "all")
    return dataset, "all", source


def _flattered(dataset: Dataset, seen: np.ndarray) -> Dataset:
    note = f"Training or validation saw {seen.sum()} of these {len(seen)} samples"
    return noting(dataset, f"{note}, which flatters the figures.") if seen.any() else dataset


def _on_its_own_data(job: Job) -> bool:
    given = job.settings.data_dir
    return job.folder.settings().run.get("data_dir") == (given and storage.absolute(given))


def _read_again(job: Job, data: Dataset | None) -> Dataset:
    """The run's data, or other data with the run's class indices."""
    path, trained_on = job.settings.data_dir, job.facts.class_names
    if data is None and path and _on_its_own_data(job) and not storage.exists(path):
        raise UserError(f"The run's data is no longer at {path}. Pass its place as --data_dir.")
    if data is None:
        refuse_untrusted(job.settings.layout, "layout", job.folder.path)
    classes = () if job.facts.from_python else trained_on
    reading = inputs.reading_of(job.model, job.settings, job.facts)
    dataset = inputs.read_data(
        job.model,
        path,
        data,
        classes=classes,
        reading=reading,
        manifest=remembered(job.folder, job.settings, job.task),
    )
    if classes and list(dataset.class_names) != trained_on:
        raise UserError(
            f"The data's classes are {list(dataset.class_names)}, but the run was trained on "
            f"{trained_on}. Give the same classes in the same order."
        )
    return dataset
