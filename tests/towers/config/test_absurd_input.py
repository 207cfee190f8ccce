"""Wrong types and absurd values, in each flag and each stored file, get a clear refusal."""

import contextlib
import copy
import json
import re
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest
import tomli_w
from hypothesis import given, settings
from hypothesis import strategies as st

import towers
from tests.tiny_models import BatchNormNet
from towers import Stage, UserError
from towers.cli.main import COMMANDS, main, parser_of
from towers.config.fields import settings_of, types_of
from towers.config.resolution import given_layers, new_job
from towers.config.settings import Settings
from towers.exporting.versions import MANIFEST, Manifest
from towers.reporting.history import training_curves
from towers.runs.folder import RunFolder

FIELDS = {**settings_of(Settings), **settings_of(Stage)}
# Any text may name a file, a model or a scope, and any finite number may be a threshold.
FREE = {n for record in (Settings, Stage) for n in FIELDS if "str" in str(types_of(record).get(n))}
FREE = {name for name in FREE if "choices" not in FIELDS[name].metadata} - {"rate_scales"}
NO_NUMBERS = st.sampled_from(["nan", "inf", "1e999", "0x", "1,,x", "[1]", "9" * 5000])
NO_NUMBERS |= st.text("abcé\\/%{}", min_size=1)
TOO_MUCH = st.integers(10**10, 10**30).map(str) | st.integers(-(10**30), -1).map(str)
FLAGS = [
    (command, action.dest)
    for command in COMMANDS
    for action in parser_of(command)._actions
    if action.dest in FIELDS.keys() - FREE or action.metavar in ("N", "X") or action.choices
]
REQUIRED = {
    "predict": ["--data_dir=nowhere"],
    "prepare": ["--data_dir=nowhere", "--output_dir=nowhere"],
    "data": ["--data_dir=nowhere"],
    "export": ["--export_dir=nowhere"],
    "serve": ["--export_dir=nowhere"],
    "compare": ["nowhere"],
}
WRONG_VALUES = [None, True, -1, 10**30, 0.5, "text", [], [[1]], {}, {"a": "b"}]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_every_flag_refuses_what_it_cannot_mean(capsys):
    @settings(max_examples=3)
    @given(NO_NUMBERS, TOO_MUCH)
    def refuses(word, number):
        for command, flag in FLAGS:
            for value in (word,) if flag == "threshold" else (word, number):
                status = main([command, *REQUIRED.get(command, []), f"--{flag}={value}"])
                said = capsys.readouterr().err
                assert status == 2 and flag in said, (command, flag, value, said)

    assert len(FLAGS) > 100
    refuses()


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--set width=0", "width must be at least 1"),
        ("--model unet --set widths=8,100000", "widths must be at most"),
        ("--image_size 100000x100000", "at most 67,108,864 pixels"),
        ("--mask_dilation 100000", "at most 256"),
        ("--train_steps 99999999999999999999", "at most 1,000,000,000"),
        ("--batch_size 1000000000", "at most 1,048,576"),
        ("--batch_size_per_gpu 1000000000", "batch_size must be at most 1,048,576"),
        ("--batch_size 1000000", "the limit is 4"),
        ("--num_gpus 1000", "at most 256"),
        ("--lr 0.1", "Did you mean '--learning_rate'? See"),
        ("--gpus 2", "Did you mean '--num_gpus'?"),
        ("--data_dir=a\0b", "data_dir must be text"),
    ],
)
def test_stated_limits_and_suggestions(capsys, flags, message):
    assert main(["train", *flags.split()]) == 2
    assert message in capsys.readouterr().err


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sound") / "run"
    towers.train(BatchNormNet, model_dir=folder, stage="body", train_steps=2, steps_per_eval=1)
    towers.export(folder, folder / "export", force=True)
    return folder


def test_a_flag_without_effect_is_said(capsys):
    idle = {"init_scopes": "body", "target_recall": 0.9, "mask_dilation": 2, "momentum": 0.5}
    new_job(BatchNormNet, given_layers(None, None, idle | {"stage": "body", "patience": 2}))
    assert re.findall(r"--(\w+) has no effect", capsys.readouterr().err) == list(idle)


def spoilt(content):
    """Copies with one value, at any depth, of another type. Each comes with that value's key."""
    pairs = content.items() if isinstance(content, dict) else list(enumerate(content))[:1]
    for key, value in pairs:
        inner = spoilt(value) if isinstance(value, dict | list) else ()
        wrong = ((key, each) for each in WRONG_VALUES if type(each) is not type(value))
        for name, other in (*wrong, *inner):
            changed = copy.copy(content)
            changed[key] = other
            yield name, changed


def use_facts(folder):
    facts = folder.facts()
    return (
        facts.image_shape,
        facts.spatial,
        [spec.tensor for spec in facts.inputs.values()],
        facts.pixel_scale,
    )


def use_marker(folder):
    marker, _ = folder.checkpoints.load(best=True)
    return marker.record.step / marker.record.length, marker.record.diverged, marker.log_lines + 1


READERS = {
    "run.json": use_facts,
    "seen.json": lambda folder: "a" in folder.seen().checksums,
    "versions.json": lambda folder: [each | {} for each in folder.versions()],
    "checkpoints/ckpt-000002.json": use_marker,
    f"export/1/{MANIFEST}": lambda folder: sorted(
        Manifest.read(Path(folder.path, "export/1")).outputs
    ),
    "settings.toml": lambda folder: Settings(**folder.settings().run),
}


@pytest.mark.parametrize("name", READERS)
def test_a_stored_file_is_usable_or_named(run, tmp_path, capsys, name):
    path, refusals = shutil.copytree(run, tmp_path / "run") / name, 0
    load, dump = (tomllib.loads, tomli_w.dumps) if "toml" in name else (json.loads, json.dumps)
    for key, content in [*spoilt(load(path.read_text())), ("all", {})]:
        with contextlib.suppress(TypeError):  # TOML has no null.
            path.write_text(dump(content))
        try:
            READERS[name](RunFolder(str(tmp_path / "run")))
        except UserError as error:
            assert path.name in str(error), (key, str(error))
            refusals += 1
        refusals += path.name in capsys.readouterr().err
    assert refusals > {"seen.json": 40, "versions.json": -1}.get(name, 50)  # The last may be lost.


def test_damaged_lines_of_the_log_are_left_out_and_named(capsys):
    line = {"stage": "s", "attempt": 1, "step": 1, "split": "train", "loss": 0.5}
    lines = [line, [], 3, *(content for _, content in spoilt(line))]
    text = "".join(json.dumps(each) + "\n" for each in lines)
    [chart] = training_curves(text.encode(), {"s": 1}, "loss")
    assert np.isfinite(chart.lines["training"]).all()
    assert "metrics.jsonl, first line 2" in capsys.readouterr().err
