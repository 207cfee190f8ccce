import re
import runpy
from pathlib import Path

import pytest

import towers

EXAMPLES = Path(__file__).parent.parent / "examples"
NARROW = {"width": 4, "features": 8}
# Each model's options, and its last stage.
MODELS = {
    "slim_classifier.py:Classifier": ({"width": 4}, "train"),
    "keras_classifier.py:KerasClassifier": ({"width": 4}, "train"),
    "contrastive.py:SimCLR": ({"width": 4}, "tune"),
    "three_stages.py:Tuned": (NARROW, "tune"),
    "adversarial_masks.py:Adversarial": (NARROW, "dec"),
    "defect_kinds.py:Kinds": (NARROW, "dec"),
}


def test_every_example_is_run():
    run = {name.split(":")[0] for name in MODELS} | {"classic_towers.py"}
    assert {path.name for path in EXAMPLES.glob("*.py")} == run


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.name)
def test_it_is_short_and_uses_only_public_names(path):
    text = path.read_text()
    assert len(text.splitlines()) < 60
    assert set(re.findall(r"from (towers\S+) import", text)) <= {"towers.models.segdecnet"}
    assert set(re.findall(r"\btowers\.(\w+)", text)) <= {*towers.__all__, "models"}


def test_the_slim_classifier_is_under_30_lines():
    assert len((EXAMPLES / "slim_classifier.py").read_text().splitlines()) < 30


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[pytest.mark.slow] * (m[1] != "train")) for n, m in MODELS.items()],
)
def test_it_trains_and_is_found_again(name, tmp_path):
    options, last_stage = MODELS[name]
    settings = {"set": options, "train_steps": 1, "val_fraction": 0, "device": "cpu"}
    towers.train(f"{EXAMPLES / name}", model_dir=tmp_path, **settings)
    figures = towers.evaluate(tmp_path, device="cpu")
    assert (figures["stage"], figures["step"]) == (last_stage, 1)
    assert figures["loss"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_it_keeps_the_promise(name):
    # The stage dec is SegDecNet's own, which is checked elsewhere.
    stage = {"Tuned": "tune", "Adversarial": "seg", "Kinds": "seg"}.get(name.split(":")[1], "all")
    settings = {"set": MODELS[name][0], "stage": stage, "num_gpus": 3, "device": "cpu"}
    assert towers.check(f"{EXAMPLES / name}", **settings).passed


def test_the_classic_script_learns():
    assert runpy.run_path(EXAMPLES / "classic_towers.py")["train"]() < 0.15
