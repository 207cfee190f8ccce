"""What batch norm costs on a GPU, once TensorFlow has optimised the graph."""

import pytest
import tensorflow as tf

from tests.engine_kit import get_variable, plan_for
from tests.gpu.gpu_kit import after_grappler, images
from towers import layers
from towers.engine.train_graph import TrainGraph
from towers.models.resnet import ResNet18

pytestmark = pytest.mark.slow


def ops_of_resnet(towers=1):
    graph = TrainGraph(plan_for(ResNet18(), images(5, 64), None, towers, False, "gpu"))
    return after_grappler(graph, graph.turns[0].train_op)


def plain_fused_norm(inputs, context, scope, **_):
    gamma, beta = (get_variable(f"{scope}/{name}", inputs.shape[-1:]) for name in ("gamma", "beta"))
    return tf.compat.v1.nn.fused_batch_norm(inputs, gamma, beta)[0]


def test_one_tower_costs_little_more_than_a_plain_fused_norm(monkeypatch):
    ours = ops_of_resnet()
    monkeypatch.setattr(layers, "batch_norm", plain_fused_norm)
    plain = ops_of_resnet()
    assert ours["FusedBatchNormV3"] == plain["FusedBatchNormV3"] == 20
    assert ours.total() <= 1.5 * plain.total()
    assert 0 < ours["Transpose"] <= 4


def test_towers_that_exchange_their_statistics_add_no_transposes():
    assert 0 < ops_of_resnet(towers=2)["Transpose"] <= 4
