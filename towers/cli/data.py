"""Show how a data set is read: its layout, classes, splits, sizes and problems.

Exits 2 if a file has a problem. It loads TensorFlow only with --model, or for a URL.
"""

from __future__ import annotations

import sys
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from towers.cli.flags import Parser
from towers.cli.output import Result, format_table
from towers.config.settings import READING, Layer, Settings, merge_settings
from towers.errors import UserError
from towers.internals.quiet import import_quietly

if TYPE_CHECKING:
    from towers.data.source import Dataset, Sample, Source

    Prepare = Callable[[Source, int], Sample]

_SPLITTING = ("seed", "split_seed", "val_fraction", "folds_file", "fold")


def add_flags(parser: Parser) -> None:
    parser.add_argument("--data_dir", required=True, help="a folder, zip, list or annotation file")
    parser.add_argument(
        "--kind",
        choices=("classification", "segmentation", "defect"),
        help="by default it follows --model, or else the layout",
    )
    parser.add_argument("--model", help="show the data as this model gets it")
    parser.add_argument("--preview", metavar="FILE.png", help="draw samples with their masks")
    parser.add_settings(
        "as for training", (*READING, "value_range", "image_size", "scale", *_SPLITTING)
    )


def run(values: dict[str, Any], typed: list[str]) -> Result:
    kind, preview = values.pop("kind", None), values.pop("preview", None)
    settings = merge_settings([Layer.of(values)])
    from towers.data.io.problems import few
    from towers.data.tools.describing import describe
    from towers.data.tools.preview import check_place, write_preview

    if preview:
        check_place(preview)
    if "model" in values:
        dataset, kind, prepare = _for_model(values, kind)
    else:
        dataset, kind, prepare = _for_any_model(settings, kind)
    facts = describe(dataset, kind)
    skipped = facts["skipped"]
    facts |= {"problems": [] if settings.skip_bad else skipped, "preview": preview}
    if facts["problems"]:
        # What is missing for want of those files is no cause for a warning.
        notes = [n for n in facts["notes"] if skipped[0] not in n and not n.startswith("Warning")]
        facts |= {"skipped": [], "notes": notes}
        heading = "Error: training would stop at these files, unless given --skip_bad:"
        print("\n  ".join([heading, *few(skipped)]), file=sys.stderr)
    if preview:
        write_preview(dataset, preview, prepare)
    return Result(facts, _text(facts), exit_status=2 if facts["problems"] else 0)


def _for_any_model(settings: Settings, kind: str | None) -> tuple[Dataset, str, Prepare]:
    """Unreadable files are always skipped here, so that all the rest can be shown."""
    from towers.data.geometry.resizing import resize_by_role, resize_defects
    from towers.data.geometry.roles import spatial_names
    from towers.data.layouts import open_dataset
    from towers.data.scan.scaling import measure_scale, scaled
    from towers.data.splits.drawing import split_dataset

    path, reading = str(settings.data_dir), replace(settings.reading, skip_bad=True)
    dataset = open_dataset(path, kind, reading=reading)
    kind = dataset.findings.kind if dataset.findings else str(kind)
    if len(dataset.train) or settings.folds_file:
        dataset = split_dataset(
            dataset,
            seed=settings.seed_of_splits,
            val_fraction=settings.val_fraction,
            folds_file=settings.folds_file,
            fold=settings.fold,
        )
    dataset = scaled(dataset, measure_scale(dataset, settings.value_range))
    dataset = replace(dataset, notes=(*dataset.notes, *_on_training(dataset, kind)))

    def prepare(source: Source, index: int) -> Sample:
        sample = source.get(index)
        if not (size := settings.image_size):
            return sample
        resized = {name: resize_by_role(name, sample[name], size) for name in spatial_names(sample)}
        if kind == "defect" and "mask" in sample:
            resized["mask"] = resize_defects(sample["mask"], size)
        return resized

    return dataset, kind, prepare


def _on_training(dataset: Dataset, kind: str) -> list[str]:
    labels = set(dataset.train.labels.tolist())
    if not labels:
        return ["Warning: there is no training split, so this data can only be evaluated on."]
    if len(labels) > 1 or kind == "segmentation":
        return []
    name = dataset.class_names[labels.pop()]
    ways = {
        "good": " Train on it with --pretrained auto, which learns from good parts alone.",
        "defect": " Add good images, or train a segmentation model: --model unet.",
    }
    way = ways[name] if kind == "defect" else " A model needs two classes."
    return [f"Warning: all training samples are of class {name!r}.{way}"]


def _for_model(values: Mapping[str, Any], kind: str | None) -> tuple[Dataset, str, Prepare]:
    import_quietly("tensorflow")

    from towers.config.resolution import given_layers, new_job

    with tempfile.TemporaryDirectory() as empty:  # So that no stored run lends its settings.
        given = {**values, "model_dir": empty, "device": "cpu", "skip_bad": True}
        job, dataset = new_job(None, given_layers(None, None, given))
    if kind not in (None, job.task.kind):
        raise UserError(f"{values['model']} takes no {kind} data. Leave out --kind or --model.")
    if job.facts.image_shape is None:
        raise UserError(
            f"{values['model']} takes no images, and this command describes only those."
        )
    (height, width), how = job.facts.image_size, "in tiles of" if job.settings.tile else "at"
    note = f"{values['model']} gets the images {how} {height}x{width} (height x width)."

    def prepare(source: Source, index: int) -> Sample:
        sample = {"label": source.labels[index], **source.get(index)}
        return sample if job.settings.tile else job.preparation()(sample)

    return replace(dataset, notes=(*dataset.notes, note)), job.task.kind, prepare


def _text(facts: Mapping[str, Any]) -> str:
    from towers.data.io.problems import some

    images, defects = facts["images"], facts["defects"]
    reason = facts["reason"] and f" (--layout {facts['layout']}), since {facts['reason']}"
    types = ", ".join(f"{count} {name}" for name, count in images["types"].items())
    low, high = images["values"]
    colour = {1: "grey", 3: "colour"}.get(images["channels"], "any channels")
    lines = [
        f"Data: {facts['data']}, read as {facts['kind']} data.",
        f"Layout: {facts['layout_title']}{reason}.",
        "",
        format_table([_column(name, split) for name, split in facts["splits"].items()]),
        "",
        f"Images: {colour}; {types}; values from {low:g} to {high:g}.",
        *(f"  {side}: {_spread(images[side])}" for side in ("height", "width")),
    ]
    if defects:
        lines.append(f"Defects: {defects['measured']} measured, in pixels of the original images.")
        lines += [f"  {name}: {_spread(defects[name])}" for name in ("area", "length", "width")]
    copies = some((" = ".join(names) for names in facts["duplicates"]), 3)
    lines.append(f"Identical files: {copies or 'none'}.")
    lines += [note if note.startswith("Warning") else f"Note: {note}" for note in facts["notes"]]
    if problems := facts["problems"]:
        lines.append(f"Problem: all this leaves out what the error names, such as {problems[0]}")
    return "\n".join([*lines, *([f"Preview: {facts['preview']}"] if facts["preview"] else [])])


def _column(name: str, split: Mapping[str, Any]) -> dict[str, Any]:
    counts = {"samples": split["samples"], "with a mask": split["masks"], "groups": split["groups"]}
    classes = {f"class {label}": count for label, count in split["by_class"].items()}
    kinds = {f"kind {label}": count for label, count in split["by_kind"].items()}
    return {"": name} | counts | classes | kinds


def _spread(values: Mapping[str, int]) -> str:
    if values["least"] == values["most"]:
        return str(values["most"])
    return "{least} to {most}, median {median}".format(**values)
