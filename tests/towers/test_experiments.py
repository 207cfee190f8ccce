"""Seeds, folds, comparing runs, versions, and using a run from Python."""

import json
import statistics

import keras
import numpy as np
import pytest

import towers
from tests import inspection_kit as kit
from tests.own_kit import POINTS, Line, stop_at, train
from towers import UserError
from towers.cli.main import main
from towers.exporting.saved_model import TENSOR, LoadedModel
from towers.runs.folder import RunFolder


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    each = {"a": {}, "b": {"seed": 1, "split_seed": 0}, "c": {"seed": 1, "learning_rate": 0.01}}
    for name, settings in each.items():
        train(folder / name, val_fraction=0.3, **settings)
    return [str(folder / name) for name in each]


def test_the_split_follows_its_own_seed(runs):
    a, b, c = (RunFolder(run).facts().fingerprint for run in runs)
    assert a == b != c
    with pytest.raises(UserError, match="split_seed: was 0, now 2"):
        train(runs[0], val_fraction=0.3, split_seed=2)


def test_compare_shows_what_differs_and_pools_seeds(runs, capsys):
    assert main(["compare", *runs, "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["runs"][2]["settings"] == {
        "seed": 1,
        "split_seed": 1,
        "train.learning_rate": 0.01,
    }
    losses = [run["figures"]["loss"] for run in result["runs"][:2]]
    pooled, single = result["groups"]
    assert (pooled["runs"], pooled["settings"]) == (runs[:2], {"train.learning_rate": 0.05})
    assert pooled["mean"]["loss"] == pytest.approx(sum(losses) / 2)
    assert (pooled["spread"]["loss"], single["spread"]["loss"]) == (statistics.stdev(losses), None)
    assert main(["compare", *runs]) == 0
    assert f"{sum(losses) / 2:.4g} +- {statistics.stdev(losses):.2g}" in capsys.readouterr().out


def test_the_versions_are_printed_and_stored(runs, capsys):
    assert main(["--version"]) == 0
    printed = dict(line.split() for line in capsys.readouterr().out.splitlines())
    assert RunFolder(runs[0]).versions() == [printed]
    assert (printed["towergrad"], printed["numpy"]) == (towers.__version__, np.__version__)


def test_crossval_tests_each_sample_once_from_the_same_start(tmp_path):
    network = keras.Sequential([keras.Input([3]), keras.layers.Dense(2)])
    start, data = network.get_weights()[0], (POINTS["x"], POINTS["y"] > 1)
    steps, settings = [], {"train_steps": 2, "val_fraction": 0, "device": "cpu"}
    model = towers.KerasModel(network)
    pooled = towers.crossval(
        model, data, folds=2, model_dir=tmp_path, hooks=steps.append, **settings
    )
    assert (pooled["samples"], len(pooled["folds"]), len(steps)) == (23, 2, 4)
    assert (network.get_weights()[0] == start).all()


def test_arrays_are_predicted_as_the_export_does(tmp_path):
    class InANotebook(kit.Shades):
        pass

    towers.train(InANotebook, kit.dataset(), model_dir=tmp_path / "run", device="cpu")
    images = np.zeros((5, *kit.SIZE, 1), np.uint8)
    images[[1, 4], 2, 2] = 255
    found = towers.predict(tmp_path / "run", images, model=InANotebook, num_gpus=2)
    assert found["classes"].tolist() == [0, 1, 0, 0, 1] and found["labels"].dtype.kind == "U"
    path = towers.export(tmp_path / "run", tmp_path / "export", model=InANotebook)["path"]
    served = LoadedModel(path).run(TENSOR, {"image": images})
    np.testing.assert_allclose(served["probabilities"], found["probabilities"], 1e-6)

    sizes = [np.full((30, 7), 255, np.uint8), np.zeros((4, 4, 3), np.uint8)]
    assert towers.predict(tmp_path / "run", sizes, model=InANotebook)["classes"].tolist() == [1, 0]
    with pytest.raises(UserError, match=r"Pass \[image\]"):
        towers.predict(tmp_path / "run", images[0], model=InANotebook)


def test_a_missing_input_is_not_taken_for_zeros(tmp_path):
    train(tmp_path, hooks=stop_at(1))
    with pytest.raises(UserError, match=r"depends on \['x'\]"):
        towers.predict(tmp_path, {"y": POINTS["y"]}, model=Line)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({}, "same seeds"),
        ({"seed": 5, "split_seed": 0, "data": POINTS | {"y": -POINTS["y"]}}, "data"),
    ],
)
def test_compare_pools_only_repeats(runs, settings, words, tmp_path, capsys):
    train(tmp_path, val_fraction=0.3, **settings)
    assert main(["compare", runs[0], str(tmp_path), "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert len(result["groups"]) == 2 and words in result["notes"][0]
