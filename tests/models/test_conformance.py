"""Every built-in model passes `towers check`. A new one is enrolled by being in BUILT_IN."""

import pytest

import towers
from tests.models import timm_layouts
from towers.config.model_classes import load_model_class
from towers.models import BUILT_IN

# A model gets those of these options that it has. One that has none runs at its full size.
SMALL = {"width": 4, "features": 8, "widths": (4, 8), "memory": 8}
COSTLY = {"segdecnet", "patchcore", "unet", "vgg16", "resnet18", "resnet34", "resnet50"}


def small(name, folder):
    model = load_model_class(name)
    options = {key: value for key, value in SMALL.items() if key in model().options}
    if model().options.get("pretrained"):  # Tests download nothing.
        options["pretrained"] = timm_layouts.resnet_file(folder)
    return model(**options)


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] if n in COSTLY else []) for n in BUILT_IN]
)
def test_two_towers_take_the_step_of_one_device(name, tmp_path, few_blocks):
    model = small(name, tmp_path)
    report = towers.check(model, num_gpus=2, device="cpu")
    assert {c.stage for c in report.comparisons} == {stage.name for stage in model.stages()}
