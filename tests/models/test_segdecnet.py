import functools

import numpy as np
import pytest
import tensorflow as tf

from tests.engine_kit import assert_close, plan_for, run_steps, step_with_gradients
from towers.data.adapters.arrays import ArraySource
from towers.engine.graph import TowerGraph
from towers.engine.sessions import PredictEngine, TrainEngine
from towers.models.segdecnet import SegDecNet

SLIM = SegDecNet(width=3, features=8)
STAGES = {stage.name: stage for stage in SLIM.stages()}


def defects(size, shape=(76, 28)):
    rng = np.random.default_rng(size)
    label = (np.arange(size) + 1) % 2
    mask = np.zeros((size, *shape), np.uint8)
    mask[label == 1, 10:45, 3:27] = 1
    return {
        "image": rng.integers(0, 256, (size, *shape, 1), np.uint8),
        "mask": mask,
        "has_mask": (np.arange(size) != 2).astype(np.float32),
        "label": label,
        "key": np.arange(size),
    }


@functools.cache
def one_device(stage, size):
    return run_steps(SLIM, [defects(size)], STAGES[stage])


@pytest.mark.parametrize("towers, size", [(2, 7), (3, 7), (4, 3)])
@pytest.mark.parametrize("stage", STAGES)
def test_tower_averaging_equals_single_device_gradients(stage, towers, size):
    result, state = run_steps(SLIM, [defects(size)], STAGES[stage], towers=towers)
    reference, _ = one_device(stage, size)
    assert_close(result.gradients, reference.gradients, 1e-4)
    assert result.losses == pytest.approx(reference.losses, rel=1e-5)
    assert all(np.isfinite(value).all() for value in state.values())
    scopes = {"seg": {"segment"}, "dec": {"decision"}}.get(stage, {"segment", "decision"})
    assert {name.split("/")[0] for name in result.gradients} == scopes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stage", "precision", "tolerance"),
    # On some CPUs float32 rounding alone moves the segmentation net's gradients by over 1e-4.
    [("seg", "float64", 1e-12), ("dec", "float32", 1e-4), ("joint", "float64", 1e-12)],
)
def test_tower_averaging_at_the_real_width(stage, precision, tolerance):
    model = SegDecNet()
    one, three = (
        run_steps(model, [defects(4)], STAGES[stage], towers=n, precision=precision)[0].gradients
        for n in (1, 3)
    )
    assert_close(three, one, tolerance)


def test_dec_leaves_the_segmentation_weights_bit_for_bit():
    _, before = one_device("seg", 7)
    _, after = run_steps(SLIM, [defects(7)] * 2, STAGES["dec"], before, towers=2)
    changed = {name for name in before if before[name].tobytes() != after[name].tobytes()}
    assert changed == {name for name in before if name.startswith("decision/")}


def test_dec_on_cached_features_runs_nothing_of_the_segmentation_net():
    plan = plan_for(SLIM, defects(7), STAGES["dec"])
    with TrainEngine(plan, {}) as engine:
        rows = plan.slicing.arrange(defects(7))
        cached = engine.reusables(rows)
        result = step_with_gradients(engine, rows, 0.05, reused=cached, reads=["trace"])
    metadata = result.tensors["trace"]
    ran = [node.node_name for device in metadata.step_stats.dev_stats for node in device.node_stats]
    assert any("decision/conv1" in name for name in ran)
    assert not any("segment/conv" in name for name in ran)
    assert_close(result.gradients, one_device("dec", 7)[0].gradients, 1e-4)


def test_mixed_sends_no_gradient_from_the_decision_into_the_features():
    batch = defects(3) | {"has_mask": np.zeros(3, np.float32)}
    gradients = run_steps(SLIM, [batch], STAGES["mixed"])[0].gradients
    assert {name.split("/")[0] for name, value in gradients.items() if value.any()} == {"decision"}


def test_the_real_net_has_the_papers_size_and_slims_names():
    specs = TowerGraph(plan_for(SegDecNet(), defects(1), STAGES["dec"]), False).variables.specs
    assert round(sum(np.prod(spec.shape) for spec in specs.values()) / 1e6, 1) == 15.7
    assert specs["segment/conv10/weights"].shape == (15, 15, 64, 1024)
    assert specs["decision/fully_connected/weights"].shape == (66, 2)


def test_a_score_does_not_depend_on_its_batch():
    def scores(batch):
        plan = plan_for(SLIM, batch, STAGES["dec"])
        with PredictEngine(plan) as engine:
            engine.load(one_device("joint", 7)[1])
            return engine.predict(plan.slicing.arrange(batch))["predictions"]["score"]

    batch = defects(7)
    alone = scores({name: values[4:5] for name, values in batch.items()})
    assert alone[0] == pytest.approx(scores(batch)[4], abs=1e-5)


def test_a_size_that_leaves_one_pixel_does_not_normalise_it_to_a_constant():
    names = TowerGraph(plan_for(SLIM, defects(1, (64, 64))), False).variables.specs
    assert "decision/conv3/biases" in names and "decision/conv2/biases" not in names


@pytest.mark.parametrize(
    "typical, size", [((1260, 500), (640, 256)), ((630, 230), (640, 224)), ((40, 40), (96, 96))]
)
def test_the_default_size_follows_the_data(typical, size):
    assert SLIM.image_size(typical) == size


def test_a_subclass_can_swap_the_backbone():
    class Shallow(SegDecNet):
        def backbone(self, image, context):
            kernel = tf.compat.v1.get_variable("kernel", [3, 3, 1, 4])
            return tf.nn.conv2d(image, kernel, 4, "SAME")

    result, _ = run_steps(Shallow(), [defects(3)], STAGES["seg"], towers=2)
    assert result.gradients["segment/kernel"].any()


@pytest.mark.parametrize("count, steps", [(3, [450, 300]), (50, [600, 400]), (200, [900, 600])])
def test_a_few_defects_get_a_shorter_schedule(count, steps):
    source = ArraySource(arrays := defects(2 * count), arrays["label"])
    lengths = [stage.train_steps for stage in SLIM.stages_for(source, (76, 28))]
    assert lengths == [*steps, 600, 600]
