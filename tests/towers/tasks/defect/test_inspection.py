"""Defect figures, and what a whole run makes of awkward defect data."""

import os
import shutil

import numpy as np
import pytest
import tensorflow as tf

from tests import inspection_kit as kit
from towers.api import evaluate, train
from towers.data.layouts import open_dataset
from towers.data.splits.drawing import split_dataset
from towers.tasks.scores import best_f1_figures, rate_interval


def test_the_papers_figures_say_that_their_threshold_is_from_the_scored_split():
    labels, scores = np.array([1, 0, 1, 1, 0, 0]), np.array([0.9, 0.8, 0.7, 0.4, 0.3, 0.2])
    assert best_f1_figures(labels, scores) == pytest.approx(
        {
            "best_f1_on_this_split": 6 / 7,
            "best_f1_threshold_on_this_split": 0.35,
            "false_alarms_at_best_f1_on_this_split": 1,
            "misses_at_best_f1_on_this_split": 0,
        }
    )
    assert set(best_f1_figures(labels * 0, scores).values()) == {None}


def test_the_interval_of_a_rate_is_wilsons():
    assert rate_interval(0, 10) == pytest.approx((0, 0.2775), abs=1e-4)
    assert rate_interval(5, 10) == pytest.approx((0.2366, 0.7634), abs=1e-4)


def test_a_run_without_defects_to_validate_on_says_so_and_flags_no_good_image(tmp_path):
    data = kit.dataset(val=kit.source([20, 30], [0, 0]), test=kit.source([40, 200], [0, 1]))
    figures = evaluate(kit.trained(kit.Spots, tmp_path, data), data)
    assert figures["threshold"] == 0.5 and figures["threshold_source"].endswith("and no defect")
    assert (figures["false_alarms"], figures["misses"]) == (0, 0)


def test_black_masks_are_pointed_out_by_training_and_by_evaluation(tmp_path, capfd):
    data = kit.dataset(val=kit.source([20, 90], [0, 1]), test=kit.source([11, 12], [0, 1]))
    figures = evaluate(kit.trained(kit.Spots, tmp_path, data), data)
    assert "Warning: Every predicted mask is all black" in capfd.readouterr().err
    assert any("all black" in note and "--train_steps" in note for note in figures["notes"])
    assert (figures["misses"], figures["false_alarms"], figures["accuracy"]) == (1, 0, 0.5)


def test_the_threshold_for_a_wanted_recall_comes_from_validation_data_alone(tmp_path):
    val = kit.source([250, 240, 150, 140, 130, 61, 41], [1, 1, 0, 0, 0, 1, 0])
    data = kit.dataset(val=val, test=kit.source([100, 200], [0, 1]))
    figures = evaluate(kit.trained(kit.Spots, tmp_path, data, target_recall=1), data)
    assert figures["threshold"] == pytest.approx(51 / 255)
    assert (figures["false_alarms"], figures["false_alarms_at_best_f1_on_this_split"]) == (1, 0)


def test_the_order_in_which_files_are_listed_changes_no_step(tmp_path, monkeypatch):
    for n in range(12):
        kit.save(tmp_path / "parts" / ("good", "defect")[n % 2] / f"{n}.png", kit.spotted(20 * n))
    listdir, logs = os.listdir, []
    for reverse in (False, True):
        monkeypatch.setattr(os, "listdir", lambda path, r=reverse: sorted(listdir(path), reverse=r))
        run = tmp_path / f"run-{reverse}"
        train(kit.Spots, tmp_path / "parts", model_dir=str(run), steps_per_eval=1)
        logs.append((run / "metrics.jsonl").read_text())
    assert logs[0] == logs[1] and logs[0].count('"val"') == 2


def test_a_finished_run_takes_a_new_target_recall_without_training(tmp_path, capfd):
    data = kit.dataset(val=kit.source([250, 240, 150, 140, 130, 61, 41], [1, 1, 0, 0, 0, 1, 0]))
    before = evaluate(kit.trained(kit.Spots, tmp_path, data), data)
    after = evaluate(kit.trained(kit.Spots, tmp_path, data, target_recall=0.9), data)
    assert 150 / 255 < before["threshold"] < 240 / 255
    assert after["threshold"] == pytest.approx(51 / 255)
    assert before["step"] == after["step"]
    assert "the 3 validation defects support a recall of 0.75" in capfd.readouterr().err


class Forgetful(kit.Spots):
    """Ranks rightly after one step, and the wrong way round after two."""

    def tower(self, batch, context):
        steps = tf.compat.v1.get_variable("steps", initializer=0.0, trainable=False)
        context.update(steps, steps + 1)
        flipped = tf.where(steps > 1.5, 1 - batch["image"], batch["image"])
        return super().tower({"image": flipped}, context)


@pytest.mark.parametrize(("defects", "step"), [(2, 2), (10, 1)])
def test_a_handful_of_defects_does_not_pick_the_checkpoint(tmp_path, defects, step):
    data = kit.dataset(val=kit.source([20, 200] * defects, [0, 1] * defects))
    run = kit.trained(Forgetful, tmp_path, data, steps_per_eval=1)
    assert evaluate(run, data, model=Forgetful)["step"] == step


def test_scarce_masks_are_shared_out_and_images_that_training_saw_are_left_out(tmp_path):
    for n in range(20):
        folder = tmp_path / "parts" / ("good", "defect")[n % 2]
        kit.save(folder / f"{n}.png", kit.spotted(10 * n))
    kit.save(tmp_path / "parts/masks/1.png", kit.spotted(255))
    dataset = open_dataset(tmp_path / "parts", "defect")
    for seed in range(12):
        assert "defect/1.png" in split_dataset(dataset, seed=seed, val_fraction=0.2).train.names

    run = kit.trained(kit.Spots, tmp_path / "run", tmp_path / "parts")
    shutil.copytree(tmp_path / "parts", tmp_path / "grown")
    kit.save(tmp_path / "grown/good/new.png", kit.spotted(7))
    assert "Left out 16 of 21 images" in str(evaluate(run, tmp_path / "grown")["notes"])
