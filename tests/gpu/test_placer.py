"""Graphs for two GPUs, through the placer that would meet them there."""

import itertools

import numpy as np
import pytest
import tensorflow as tf

from tests.engine_kit import Everything, Function, everything_batch, get_variable, plan_for
from tests.gpu.gpu_kit import images, load_hollow_gpus, place
from towers import Outputs, Stage
from towers.config.model_classes import load_model_class
from towers.engine.graph import TowerGraph
from towers.engine.train_graph import TrainGraph
from towers.models import BUILT_IN

pytestmark = pytest.mark.slow
PRECISIONS = ["float32", "bfloat16", "float16"]


@pytest.fixture(scope="module", autouse=True)
def hollow_gpus(tmp_path_factory):
    load_hollow_gpus(tmp_path_factory.mktemp("gpus"))


def on_gpus(model, batch, stage=None, towers=2, mirrored=False, **options):
    return plan_for(model, batch, stage, towers, mirrored, "gpu", **options)


@pytest.mark.parametrize("name", BUILT_IN)
def test_every_stage_in_both_placements_and_all_precisions(name, monkeypatch):
    # Repeated blocks bring no other ops.
    few = {"backbones": ("resnet-18x4", "dinov2-4x64")} if name == "patchcore" else {}
    model = load_model_class(name)(**few)
    if hasattr(model, "depths"):
        monkeypatch.setattr(type(model), "depths", (1, 1, 1, 1))
    for stage, mirrored, precision in itertools.product(model.stages(), [False, True], PRECISIONS):
        plan = on_gpus(model, images(3, 72), stage, 2, mirrored, precision=precision)
        graph = TowerGraph(plan, training=False) if stage.collect else TrainGraph(plan)
        place(graph)
        assert not graph.moved_to_cpu


@pytest.mark.parametrize(
    "options",
    [{"resnet": "18x4"}, {"pretrained": "a,b", "backbones": ("resnet-18x4", "dinov2-4x64")}],
)
def test_segdecnet_on_frozen_nets(options):
    model = load_model_class("segdecnet")(**{"pretrained": "unread"} | options)
    batch = images(3, 72)
    batch |= {"kind_mask": batch["mask"], "kind": batch["label"]}
    graph = TrainGraph(on_gpus(model, batch, model.stages()[0], precision="float16", num_kinds=2))
    place(graph)
    assert not graph.moved_to_cpu


@pytest.mark.parametrize("shards", [None, 4])
@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_every_kind_of_state_on_two_gpus(shards, mirrored, precision):
    stage = Stage("s", average_decay=0.9, clip_norm=1)
    plan = on_gpus(
        Everything(), everything_batch(3), stage, 2, mirrored, precision=precision, shards=shards
    )
    with plan.placement.gpu_arithmetic():
        for graph in (TrainGraph(plan), TowerGraph(plan, training=False)):
            place(graph)
            # The inference kernel's gradient has no deterministic form, but fails only when run.
            norms = [op for op in graph.graph.get_operations() if "BatchNormGrad" in op.type]
            assert all(op.get_attr("is_training") for op in norms)


def moved_gather(x, context):
    digits = tf.strings.to_number(tf.strings.as_string(x))
    return tf.gather(digits, [0, 1], axis=1) * x[:, :2]


def ssim(x, context):
    return tf.image.ssim_multiscale(x, x * x, 1.0, (0.5, 0.5), filter_size=3)


AWKWARD = {
    "reduce_prod": lambda x, context: tf.reduce_prod(x, [1, 2]),
    "ssim_multiscale": ssim,
    "gather": moved_gather,
    "int16 lookup": lambda x, context: (
        x[:, 0, 0]
        * tf.nn.embedding_lookup(get_variable("table", [4, 3]), tf.cast(x[:, 0, 0, 0], tf.int16))
    ),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_what_needs_the_cpu_is_placed_and_listed(name):
    def tower(batch, context):
        return Outputs({"loss": AWKWARD[name](batch["image"] * get_variable("v", []), context)})

    graph = TrainGraph(on_gpus(Function(tower), images(4, 8)))
    place(graph)
    assert graph.moved_to_cpu


@pytest.mark.parametrize("dtype", [tf.bfloat16, tf.int32, tf.uint8])
def test_any_numbers_can_be_summed(dtype):
    def tower(batch, context):
        total = context.all_sum(tf.cast(batch["weight"][0], dtype))
        assert total.dtype == dtype
        return Outputs({"loss": batch["weight"] * get_variable("v", []) * tf.cast(total, "float")})

    graph = TrainGraph(on_gpus(Function(tower), everything_batch(4)))
    place(graph)
    assert not graph.moved_to_cpu


def test_the_placer_does_refuse():
    graph = TowerGraph(on_gpus(Everything(), everything_batch(4)), training=False)
    with graph.graph.as_default(), tf.device("/device:GPU:0"):
        graph.towers[0].predictions["text"] = tf.strings.as_string(np.ones(2))
    with pytest.raises(tf.errors.InvalidArgumentError, match="Cannot assign a device"):
        place(graph)
