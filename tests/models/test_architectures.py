import math
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import towers
from tests.engine_kit import runs_bfloat16
from tests.models.harness import plan_for, predict, random_batch
from towers import Context, UserError
from towers.config.model_classes import load_model_class
from towers.config.settings import parse_settings
from towers.data.source import IGNORE_INDEX
from towers.engine.graph import TowerGraph
from towers.engine.sessions import TrainEngine, evaluation_weights
from towers.models import BUILT_IN

TINY = {
    "convnet": {},
    "unet": {"widths": (2, 2, 4)},
    "vgg16": {"width": 2},
    "resnet18": {"width": 2},
    "resnet34": {"width": 2},
    "resnet50": {"width": 2},
}


def make(name, **options):
    return load_model_class(name)(**options)


def slow_except(*quick):
    return [pytest.param(n, marks=() if n in quick else pytest.mark.slow) for n in TINY]


def test_every_built_in_model_is_tested():
    assert set(TINY) | {"segdecnet", "patchcore"} == set(BUILT_IN)


@pytest.mark.parametrize(
    ("name", "shape", "classes", "parameters"),
    [
        ("convnet", (28, 28, 1), 10, 320 + 18_496 + 36_928 + 36_928 + 650),
        # The published counts for ImageNet.
        ("vgg16", (224, 224, 3), 1000, 138_357_544),
        ("resnet18", (224, 224, 3), 1000, 11_689_512),
        pytest.param("resnet34", (224, 224, 3), 1000, 21_797_672, marks=pytest.mark.slow),
        ("resnet50", (224, 224, 3), 1000, 25_557_032),
    ],
)
def test_parameter_counts(name, shape, classes, parameters):
    graph = TowerGraph(plan_for(make(name), random_batch(1, shape), classes=classes), False)
    specs = graph.variables.specs.values()
    assert sum(math.prod(spec.shape) for spec in specs if spec.trainable) == parameters


@pytest.mark.parametrize("name", slow_except("convnet", "unet", "vgg16", "resnet18"))
def test_inference_takes_an_unknown_batch_of_grey_bfloat16_images(name):
    model = make(name, **TINY[name])
    with tf.Graph().as_default():
        context = Context(
            training=False,
            stage=model.stages()[0],
            num_classes=3,
            dtype=tf.bfloat16,
            progress=tf.ones([]),
            keys=tf.compat.v1.placeholder(tf.int64, [None]),
            real=None,
            all_sum=tf.identity,
        )
        batch = {
            "image": tf.compat.v1.placeholder(tf.bfloat16, [None, 33, 45, 1]),
            "label": tf.compat.v1.placeholder(tf.int64, [None]),
            "mask": tf.compat.v1.placeholder(tf.uint8, [None, 33, 45]),
        }
        logits = model.tower(batch, context).predictions["logits"]
    assert logits.dtype == tf.float32
    assert logits.shape.as_list() == ([None, 33, 45, 3] if name == "unet" else [None, 3])


@pytest.mark.parametrize("name", slow_except("convnet"))
def test_uneven_towers_take_the_steps_of_one(name, few_blocks):
    model, batch = make(name, **TINY[name]), random_batch(5, (34, 37, 3))
    results = []
    for count in (1, 2):
        with TrainEngine(plan_for(model, batch, towers=count, precision="float64"), {}) as engine:
            start = engine.state()
            for _ in range(2):  # A ResNet's branches get a gradient only from the second.
                assert engine.step(batch, rate=1e-3).applied
            results.append(evaluation_weights(engine.state()))
    for variable, value in results[0].items():
        np.testing.assert_allclose(results[1][variable], value, atol=1e-8, err_msg=variable)
        assert variable.startswith("input/") or (value != start[variable]).any(), variable


@pytest.mark.slow
@pytest.mark.parametrize("name", TINY)
@runs_bfloat16
def test_bfloat16_gives_nearly_the_loss_and_gradient_of_float32(name):
    model, batch, steps = make(name, **TINY[name]), random_batch(8, (64, 64, 3)), []
    for precision in ("float32", "bfloat16"):
        with TrainEngine(plan_for(model, batch, precision=precision), {}) as engine:
            steps.append(engine.step(batch, rate=1e-3))
    assert steps[1].losses["loss"] == pytest.approx(steps[0].losses["loss"], rel=0.02)
    assert steps[1].gradient_norm == pytest.approx(steps[0].gradient_norm, rel=0.2)


def log_softmax(logits):
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


@pytest.mark.parametrize("size", [(18, 21), (28, 23)])
def test_convnet_equals_the_usual_order_of_layers_on_the_whole_image(size):
    batch = random_batch(2, (*size, 1))
    with TrainEngine(plan_for(make("convnet"), batch), {}) as engine:
        weights = engine.state()
    net = 2 * (batch["image"] / np.float32(255)) - 1
    for name in ("conv1", "conv2", "conv3"):
        net = tf.nn.relu(tf.nn.conv2d(net, weights[f"{name}/weights"], 1, "VALID"))
        net = net if name == "conv3" else tf.nn.max_pool2d(net, 2, 2, "VALID")
    expected = np.maximum(np.reshape(net, (2, -1)) @ weights["dense/weights"], 0)
    logits = predict(make("convnet"), batch)["predictions"]["logits"]
    np.testing.assert_allclose(logits, expected @ weights["logits/weights"], atol=1e-6)


def test_labels_are_smoothed():
    batch = random_batch(4, (18, 18, 1))
    result = predict(make("convnet", label_smoothing=0.3), batch)
    target = np.where(np.eye(3)[batch["label"]], 0.8, 0.1)
    expected = -(target * log_softmax(result["predictions"]["logits"])).sum(-1)
    np.testing.assert_allclose(result["sums"]["cross_entropy"], expected, rtol=1e-5)


def test_unet_leaves_ignored_pixels_out_of_its_loss():
    batch = random_batch(2, (3, 7, 1))
    batch["mask"][0] = batch["mask"][1, :, :4] = IGNORE_INDEX
    result = predict(make("unet", **TINY["unet"]), batch)
    known = log_softmax(result["predictions"]["logits"])[1, :, 4:]
    expected = -np.take_along_axis(known, batch["mask"][1, :, 4:, None], -1).sum()
    np.testing.assert_allclose(result["sums"]["cross_entropy"], [0, expected], rtol=1e-5)
    assert result["weights"]["cross_entropy"].tolist() == [0, 9]


def test_unet_drops_out_on_the_levels_of_128_and_256_channels(monkeypatch):
    calls = []

    def record(net, context, rate):
        calls.append((net.shape[-1], rate))
        return net

    monkeypatch.setattr("towers.layers.dropout", record)
    TowerGraph(plan_for(make("unet"), random_batch(1, (16, 16, 3))), training=False)
    assert calls == [(128, 0.2), (256, 0.2), (256, 0.2), (128, 0.2)]


@pytest.mark.parametrize(("name", "least"), [("convnet", 18), ("vgg16", 32)])
def test_too_small_images_are_refused_and_never_the_default(name, least):
    with pytest.raises(UserError, match=f"--image_size of at least {least}x{least}"):
        predict(make(name), random_batch(1, (least - 1, 40, 3)))
    assert make(name).image_size((8, 8)) == (least, least)


def test_default_sizes_keep_the_shape_of_the_data():
    assert make("convnet").image_size((28, 28)) == (28, 28)
    assert make("unet").image_size((500, 2000)) == (64, 256)
    assert make("resnet18").image_size((3000, 4000)) == (192, 256)


@pytest.mark.parametrize(
    ("name", "option", "value"),
    [
        ("unet", "widths", ""),
        ("unet", "widths", "8,0"),
        ("unet", "dropout", 1),
        ("vgg16", "dropout", -0.1),
        ("resnet18", "width", 0),
        ("convnet", "label_smoothing", 1),
        ("convnet", "pretrained", "timm/resnet18.a1_in1k"),
    ],
)
def test_bad_options_are_refused_by_name(name, option, value):
    with pytest.raises(UserError, match=option):
        make(name, **{option: value})


@pytest.mark.parametrize("path", sorted(Path(__file__).parents[2].glob("recipes/*.toml")))
def test_recipes_name_their_models_stages(path):
    recipe = parse_settings(path.read_bytes(), path.name)
    stages = make(recipe.run["model"], **recipe.options).stages()
    assert list(recipe.named_stages) == [stage.name for stage in stages if not stage.optional]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["convnet", "unet", "vgg16", "resnet18"])
def test_the_demo_learns(name, tmp_path):
    towers.train(name, model_dir=tmp_path, device="cpu")
    figures = towers.evaluate(tmp_path, device="cpu")
    assert figures["mean_iou" if name == "unet" else "accuracy"] > 0.8


@pytest.mark.slow
def test_segdecnet_learns_the_demo_that_make_runs(tmp_path):
    hardware = {"num_gpus": 4, "device": "cpu"}
    stages = towers.train(model_dir=tmp_path, **hardware)["stages"]
    assert stages["seg"]["validation"]["average_precision"] > 0.95
    assert towers.evaluate(tmp_path, **hardware)["average_precision"] > 0.95
