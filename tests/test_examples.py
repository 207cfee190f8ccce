from pathlib import Path

import pytest

import towers

EXAMPLES = Path(__file__).parent.parent / "examples"
TINY = {
    "slim_classifier.py:Classifier": {"width": 4},
    "keras_classifier.py:KerasClassifier": {"width": 4},
    "three_stages.py:Tuned": {"width": 4, "features": 8},
}
LAST_STAGE = {"three_stages.py:Tuned": "tune"}


def test_every_example_is_run():
    assert {path.name for path in EXAMPLES.glob("*.py")} == {name.split(":")[0] for name in TINY}


def test_the_slim_classifier_is_under_30_lines():
    assert len((EXAMPLES / "slim_classifier.py").read_text().splitlines()) < 30


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] if n in LAST_STAGE else []) for n in TINY]
)
def test_it_trains_and_is_found_again(name, tmp_path):
    settings = {"set": TINY[name], "train_steps": 1, "val_fraction": 0, "device": "cpu"}
    towers.train(f"{EXAMPLES / name}", model_dir=tmp_path, **settings)
    figures = towers.evaluate(tmp_path, split="val", device="cpu")
    assert (figures["stage"], figures["step"]) == (LAST_STAGE.get(name, "train"), 1)
    assert figures["loss"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("name", TINY)
def test_it_keeps_the_promise(name):
    stage = LAST_STAGE.get(name, "train")
    assert towers.check(f"{EXAMPLES / name}", set=TINY[name], stage=stage, device="cpu").passed
