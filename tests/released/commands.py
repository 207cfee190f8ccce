"""Runs commands on a copy of the version 1 fixtures, as their user would."""

import contextlib
import io
import json
from pathlib import Path

from towers.cli.main import main

MODEL = "tests.released.model:Released"
TRAIN = ("train", f"--model={MODEL}", "--data_dir=parts", "--image_size=96x24", "--num_gpus=2")


def run(*words):
    hardware = () if words[0] in ("export", "prepare") else ("--device=cpu",)
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert main([*words, *hardware, "--json"]) == 0
    return json.loads(output.getvalue())


def keys_of(value, path):
    """The paths of a JSON value's keys."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield f"{path}.{key}"
            yield from keys_of(inner, f"{path}.{key}")
    elif isinstance(value, list) and value:
        yield from keys_of(value[0], f"{path}[]")


def outputs():
    """Every JSON key and CSV column of every command but `serve`, whose tests hold its own."""
    quick = ("--train_steps=1", "--stage=seg", "--whole_share=0")
    results = {
        "train": run(*TRAIN, *quick, "--model_dir=new"),
        "evaluate": run("evaluate", "--model_dir=finished", "--data_dir=parts"),
        "predict": run("predict", "parts/part0/1.png", "--model_dir=finished", "--output_dir=out"),
        "crossval": run("crossval", *TRAIN[1:], *quick, "--folds=2", "--model_dir=folds"),
        "check": run("check", *TRAIN[1:], "--stage=dec"),
        "prepare": run("prepare", "--data_dir=parts", "--output_dir=packed"),
        "export": run("export", "--model_dir=finished", "--export_dir=export"),
    }
    for name, result in results.items():
        yield from keys_of(result, name)
    for table in ("out/predictions.csv", "folds/samples.csv", "folds/folds.csv"):
        yield f"{table}: {Path(table).read_text('utf-8-sig').splitlines()[0]}"
