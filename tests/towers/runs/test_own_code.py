"""A run knows the code that made it, and executes none that its user has not named."""

import itertools
import os
import subprocess
import sys

import keras
import pytest

import towers
from tests import inspection_kit as kit
from tests.line_kit import DarkSpots, write_parts
from tests.own_kit import POINTS, stop_at, train
from tests.processes import PATIENCE, ROOT
from towers import UserError

NET = """
import pathlib

import tensorflow as tf
import tf_slim as slim

import towers

pathlib.Path(__file__).with_suffix(".ran").touch()


class Net(towers.Model):
    task = towers.Task()

    def tower(self, batch, context):
        net = slim.fully_connected(batch["x"], 4, tf.tanh, scope="a")
        net = slim.fully_connected(net, 4, tf.tanh, scope="b")
        y = slim.fully_connected(net, 1, None, scope="head")[:, 0]
        return towers.Outputs({"error": (y - batch["y"]) ** 2}, {"y": y})
"""
_numbers = itertools.count()


def written(folder, old="", new=""):
    assert old in NET
    (path := folder / f"net{next(_numbers)}.py").write_text(NET.replace(old, new, 1))
    return f"{path}:Net"


@pytest.fixture
def run(tmp_path):
    train(tmp_path / "run", written(tmp_path), train_steps=4)
    return tmp_path / "run"


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("tf.tanh", "tf.nn.relu"),
        ("net = slim.fully_connected(net, 4", "slim.fully_connected(net, 4"),
        ("        y = ", '        net = slim.fully_connected(net, 4, scope="c")\n        y = '),
        ('batch["x"]', 'batch["x"] / 2'),
        ('batch["x"]', 'tf.abs(batch["x"])'),
    ],
    ids=["activation", "a layer less", "a layer more", "scaling", "sign"],
)
def test_changed_code_is_refused_by_every_command(run, old, new):
    model = written(run.parent, old, new)
    for command in (
        lambda: towers.evaluate(run, POINTS, model=model),
        lambda: towers.predict(run, POINTS, model=model),
        lambda: towers.export(run, run.with_name("export"), model=model, force=True),
        lambda: train(run, model, train_steps=6),
    ):
        with pytest.raises(UserError, match=r"changed: the prediction y.*--init_from"):
            command()


def test_a_changed_loss_stops_training_and_not_predicting(run):
    model = written(run.parent, "** 2", "** 4")
    assert len(towers.predict(run, POINTS, model=model)["y"]) == len(POINTS["y"])
    with pytest.raises(UserError, match="changed: the loss error"):
        train(run, model, train_steps=6)


def test_a_harmless_edit_and_other_towers_pass(run):
    model = written(run.parent, "tf.tanh", "lambda x: 2 * tf.sigmoid(2 * x) - 1")
    assert train(run, model, train_steps=6, num_gpus=3)["optimizer/train/updates"] == 6


@pytest.mark.parametrize(
    ("setting", "first", "same", "other"),
    [
        ("schedule", lambda s, n: 1 - s / n, lambda s, n: (n - s) / n, lambda s, n: 0.5**s),
        (
            "gradient_transforms",
            [lambda g, _: {n: v / 2 for n, v in g.items()}],
            [lambda g, _: {n: v * 0.5 for n, v in g.items()}],
            [lambda g, _: {n: -v for n, v in g.items()}],
        ),
        (
            "augment",
            [lambda s, rng: s | {"x": s["x"] + rng.normal(0, 0.1, 3)}],
            [lambda s, rng: s | {"x": s["x"] + 0.1 * rng.normal(size=3)}],
            [lambda s, rng: s | {"x": s["x"] + rng.normal(0, 0.2, 3)}],
        ),
    ],
)
def test_a_stages_own_function_is_known_by_what_it_does(tmp_path, setting, first, same, other):
    rule = {"optimizer": keras.optimizers.SGD()} if setting == "gradient_transforms" else {}
    train(tmp_path, hooks=[stop_at(3)], **rule, **{setting: first})
    with pytest.raises(UserError, match=r"These have changed: the .* of stage train"):
        train(tmp_path, **rule, **{setting: other})
    assert train(tmp_path, **rule, **{setting: same})["optimizer/train/updates"] == 8


@pytest.mark.slow
def test_a_received_run_executes_its_file_only_once_it_is_named(run, tmp_path):
    [file] = tmp_path.glob("net*.py")

    def as_another_user(*flags):
        file.with_suffix(".ran").unlink(missing_ok=True)
        command = [sys.executable, "-m", "towers", "export", f"--model_dir={run}", *flags]
        command.append(f"--export_dir={tmp_path / 'export'}")
        variables = os.environ | {"XDG_STATE_HOME": str(tmp_path / "state")}
        ended = subprocess.run(command, env=variables, cwd=ROOT, timeout=PATIENCE)
        return ended.returncode, file.with_suffix(".ran").exists()

    assert as_another_user() == (2, False)
    assert as_another_user(f"--model={file}:Net") == (0, True)
    assert as_another_user() == (0, True)


@pytest.mark.parametrize("form", ["{folder}/stranger.py:Net", "stranger:Net"])
@pytest.mark.parametrize("setting", ["model", "layout"])
def test_no_command_executes_what_a_runs_settings_name(tmp_path, monkeypatch, setting, form):
    monkeypatch.chdir(tmp_path)
    parts = write_parts(tmp_path / "parts", 20)
    kit.trained(DarkSpots, "run", parts)
    (tmp_path / "stranger.py").write_text(NET)
    path, line = tmp_path / "run/settings.toml", f'{setting} = "{form.format(folder=tmp_path)}"\n'
    lines = path.read_text().splitlines(keepends=True)
    path.write_text(
        "".join([line, *(each for each in lines if not each.startswith(f"{setting} "))])
    )
    commands = [lambda: towers.evaluate("run"), lambda: towers.train(model_dir="run")]
    commands.append(lambda: towers.train(config="run/settings.toml", model_dir="again"))
    if setting == "model":
        commands += [
            lambda: towers.predict("run", parts),
            lambda: towers.export("run", "export"),
            lambda: towers.train(None, parts, model_dir="next", init_from="run"),
        ]
    for command in commands:
        with pytest.raises(UserError, match=f"if you trust it, pass --{setting} "):
            command()
    assert not (tmp_path / "stranger.ran").exists()
