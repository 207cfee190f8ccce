"""Sets runs side by side: the settings that differ, and the figures over seeds."""

from __future__ import annotations

import json
import math
import statistics
from collections.abc import Sequence
from typing import Any

from towers.config.fields import refuse_unknown
from towers.config.model_classes import short_name
from towers.config.resolution import stored_job
from towers.config.settings import PACE, READING, Settings, settings_of_run
from towers.data.io import storage
from towers.data.io.writing import created, csv_heading, csv_line
from towers.errors import UserError
from towers.inference.same_pictures import SamePictures, on_new_pictures, on_test_pictures
from towers.inference.scoring import evaluate_job
from towers.runs.folder import RunFolder

# Runs that differ only in these are repeats of one experiment.
_REPEATS = ("seed", "split_seed", "shard_threads", *PACE)
_COUNTS = ("samples", "defective", "step")


def compare_runs(
    paths: Sequence[str], split: str | None = None, table: str | None = None, **data: Any
) -> dict[str, Any]:
    """Without a `split` or `data`, the figures are those that training stored of validation."""
    refuse_unknown(data, ("data_dir", *READING), "setting for a comparison")
    if data and (split or not data.get("data_dir")):
        raise UserError(
            "--data_dir scores all its pictures that no run has seen, and flags for reading apply "
            "only to it. Give it without --split."
        )
    if not paths:
        raise UserError("Name the runs to compare.")
    if table and storage.exists(table):
        raise UserError(f"{table} exists already. Give --csv another name.")
    folders = [RunFolder.existing(path) for path in dict.fromkeys(paths)]
    settings = [_settings(folder) for folder in folders]
    names = dict.fromkeys(name for each in settings for name in each)
    # A stage's setting counts only among the runs that have that stage.
    differing = [
        n for n in names if len({json.dumps(each[n]) for each in settings if n in each}) > 1
    ]
    figures, about, notes = _scores(folders, split, data)
    runs: list[dict[str, Any]] = [
        {
            "model_dir": folder.path,
            "settings": {name: own.get(name) for name in differing},
            "figures": _numbers(found),
        }
        for folder, own, found in zip(folders, settings, figures, strict=True)
    ]
    alike: dict[str, list[int]] = {}
    for index, own in enumerate(settings):
        shared = {name: own.get(name) for name in differing if name not in _REPEATS}
        alike.setdefault(json.dumps(shared), []).append(index)
    groups = []
    for key, indices in alike.items():
        members = [runs[index] for index in indices]
        doubt = _doubt(
            [folders[index] for index in indices], [settings[index] for index in indices]
        )
        pools = [[run] for run in members] if doubt else [members]
        groups += [_summary(json.loads(key), pool) for pool in pools]
        if doubt:
            notes.append(
                f"Not pooled, since {doubt}: {', '.join(r['model_dir'] for r in members)}."
            )
    if table:
        _write_table(table, runs)
    split = "new" if data else split or "val"
    return {"split": split, "runs": runs, "groups": groups, **about, "notes": notes}


def _write_table(path: str, runs: Sequence[dict[str, Any]]) -> None:
    rows = [{"run": run["model_dir"], **run["settings"], **run["figures"]} for run in runs]
    names = list(dict.fromkeys(name for row in rows for name in row))
    with created(path) as file:
        file.write(csv_heading(names))
        for cells in ([row.get(name) for name in names] for row in rows):
            listed = (",".join(map(str, x)) if isinstance(x, tuple | list) else x for x in cells)
            file.write(csv_line(list(listed)))


def _doubt(folders: Sequence[RunFolder], settings: Sequence[dict[str, Any]]) -> str:
    """Why runs with equal settings may be no repeats. A run does not record its code."""
    seeds = [(each["seed"], each["split_seed"]) for each in settings]
    data = {(seed[1], f.facts().fingerprint) for seed, f in zip(seeds, folders, strict=True)}
    if len(data) > len({split_seed for _, split_seed in seeds}):
        return "their data differs"
    return "some have the same seeds" if len(set(seeds)) < len(seeds) else ""


def _settings(folder: RunFolder) -> dict[str, Any]:
    layer, marker = folder.settings(), folder.checkpoints.load()[0]
    trained = {name: layer.named_stages.get(name, {}) for name in marker.stages}
    settings = settings_of_run(Settings(**layer.run), layer.options, trained)
    reached = ", ".join(f"{name} {record.step}" for name, record in marker.stages.items())
    about = {"model": short_name(settings["model"]), "data": folder.facts().name, "steps": reached}
    about["hooks"] = ", ".join(marker.hooks) or "none"
    return settings | about | (folder.versions() or [{}])[-1]


def _scores(folders: Sequence[RunFolder], split: str | None, data: dict[str, Any]) -> SamePictures:
    if not (split or data):
        return SamePictures(list(map(_validation_of, folders)), {}, [])
    jobs = [stored_job(folder.path, None, data) for folder in folders]
    if data or split == "test":
        return on_new_pictures(jobs) if data else on_test_pictures(jobs)
    return SamePictures([evaluate_job(job, None, split, "best") for job in jobs], {}, [])


def _validation_of(folder: RunFolder) -> dict[str, Any]:
    if not (figures := folder.checkpoints.load(best=True)[0].record.validation):
        raise UserError(f"{folder.path} has no validation figures. Pass --split test to score it.")
    return figures


def _numbers(figures: dict[str, Any]) -> dict[str, float]:
    numbers = {k: v for k, v in figures.items() if type(v) in (int, float) and math.isfinite(v)}
    return {name: value for name, value in numbers.items() if name not in _COUNTS}


def _summary(settings: dict[str, Any], runs: list[dict[str, Any]]) -> dict[str, Any]:
    """The spread is the sample standard deviation, which one run does not have."""
    names = [name for name in runs[0]["figures"] if all(name in run["figures"] for run in runs)]
    values = {name: [run["figures"][name] for run in runs] for name in names}
    return {
        "runs": [run["model_dir"] for run in runs],
        "settings": settings,
        "mean": {name: statistics.fmean(each) for name, each in values.items()},
        "spread": {
            k: statistics.stdev(each) if len(runs) > 1 else None for k, each in values.items()
        },
    }
