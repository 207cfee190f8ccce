import re
import runpy
from pathlib import Path

import pytest

import towers
from tests.models import timm_layouts

EXAMPLES = Path(__file__).parent.parent / "examples"
NARROW = {"width": 4, "features": 8}
# Each model's options, its last stage, the steps of each stage, and the least that it must reach.
MODELS = {
    "slim_classifier.py:Classifier": ({"width": 8}, "train", 400, {"accuracy": 0.6}),
    "keras_classifier.py:KerasClassifier": ({"width": 8}, "train", 400, {"accuracy": 0.6}),
    "contrastive.py:SimCLR": ({"width": 8}, "tune", 200, {"accuracy": 0.5}),
    "three_stages.py:Tuned": (NARROW, "tune", 60, {"auroc": 0.9}),
    "adversarial_masks.py:Adversarial": (NARROW, "dec", 60, {"auroc": 0.9}),
    "defect_kinds.py:Kinds": (NARROW, "dec", 100, {"auroc": 0.8}),
}


# These have a backbone. benchmarks/examples.py trains them on real data.
PRETRAINED = (
    "super_simple_net.py:SuperSimpleNet",
    "mean_teacher.py:MeanTeacher",
    "fine_tuned.py:FineTuned",
)


def test_every_example_is_run():
    run = {name.split(":")[0] for name in (*MODELS, *PRETRAINED)} | {"classic_towers.py"}
    assert {path.name for path in EXAMPLES.glob("*.py")} == run


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.name)
def test_it_uses_only_public_names(path):
    text = path.read_text()
    assert set(re.findall(r"from (towers\S+) import", text)) <= {
        "towers.models.segdecnet",
        "towers.models.backbones",
    }
    assert set(re.findall(r"\btowers\.(\w+)", text)) <= {*towers.__all__, "models", "layers"}


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_it_learns_and_is_found_again(name, tmp_path):
    """Guessing gives an accuracy of 0.2, and an AUROC of 0.5."""
    options, last_stage, steps, least = MODELS[name]
    settings = {"train_steps": steps, "steps_per_eval": steps, "learning_rate": 0.01}
    towers.train(f"{EXAMPLES / name}", model_dir=tmp_path, set=options, device="cpu", **settings)
    figures = towers.evaluate(tmp_path, device="cpu")
    assert (figures["stage"], figures["step"]) == (last_stage, steps)
    for figure, value in least.items():
        assert figures[figure] > value


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_it_keeps_the_promise(name):
    # The stage dec is SegDecNet's own, which is checked elsewhere.
    stage = {"Tuned": "tune", "Adversarial": "seg", "Kinds": "seg"}.get(name.split(":")[1], "all")
    settings = {"set": MODELS[name][0], "stage": stage, "num_gpus": 3, "device": "cpu"}
    assert towers.check(f"{EXAMPLES / name}", **settings).passed


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, stage", list(zip(PRETRAINED, ("train", "seg", "tune"), strict=True))
)
def test_one_with_a_backbone_keeps_the_promise(name, stage, tmp_path):
    settings = {"pretrained": timm_layouts.resnet_file(tmp_path), "image_size": 64, "stage": stage}
    assert towers.check(f"{EXAMPLES / name}", num_gpus=3, device="cpu", **settings).slopes[0].errors


@pytest.mark.slow
@pytest.mark.parametrize("name", PRETRAINED)
def test_one_with_a_backbone_learns(name, tmp_path):
    settings = {"pretrained": timm_layouts.resnet_file(tmp_path), "image_size": (128, 64)}
    settings |= {"train_steps": 80, "steps_per_eval": 80, "learning_rate": 3e-3}
    towers.train(f"{EXAMPLES / name}", model_dir=tmp_path / "run", device="cpu", **settings)
    assert towers.evaluate(tmp_path / "run", device="cpu")["auroc"] > 0.75


def test_the_classic_script_learns():
    assert runpy.run_path(EXAMPLES / "classic_towers.py")["train"]() < 0.15
