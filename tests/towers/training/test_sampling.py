"""Samplers, transforms that see the step, and hooks that steer both."""

import numpy as np
import pytest
import tensorflow as tf

import towers
from tests.own_kit import POINTS, Line, assert_same_bits, stop_at, train
from towers import UserError
from towers.data.adapters.arrays import ArraySource
from towers.data.feeding.moment import Moment
from towers.data.feeding.sampler import Sampler


class Telling(Line):
    def tower(self, batch, context):
        outputs = super().tower(batch, context)
        seen = {name: batch[name] for name in ("index", "tag") if name in batch}
        own = {"own": outputs.losses["squares"]}
        return towers.Outputs(outputs.losses, {**outputs.predictions, **seen, **own})


class Watch(towers.Hook):
    def __init__(self, *names):
        self.seen = {name: [] for name in names}

    def reads(self, step):
        return [f"prediction/{name}" for name in self.seen]

    def __call__(self, step):
        for name, rows in self.seen.items():
            rows.append(step.tensors[f"prediction/{name}"])


def watched(folder, *names, hooks=(), **settings):
    train(folder, Telling, hooks=[watch := Watch(*names), *hooks], **settings)
    return [np.array(rows) for rows in watch.seen.values()]


def hardest(source, now):
    return np.nan_to_num(now.losses, nan=5) + 0.01


def tagged(sample, rng, now):
    strength = now.controls.get("strength", 0)
    return sample | {"x": sample["x"] * (1 + strength), "tag": np.array([now.step, strength])}


def steer(step):
    if step.step in (3, 6):
        step.steer(strength=step.step)


def test_pools_take_turns_and_weights_count(tmp_path):
    def sampler(source, now):
        numbers = np.arange(len(source))
        return [numbers < 4, numbers < 4, (numbers == 10) * 3 + (numbers == 11)]

    [index] = watched(tmp_path, "index", sampler=sampler, batch_size=30, train_steps=20, num_gpus=2)
    rows = index.reshape(-1, 3)
    assert np.bincount(rows[:, :2].ravel()).tolist() == [100] * 4
    assert set(rows[:, 2]) == {10, 11} and 0.65 < np.mean(rows[:, 2] == 10) < 0.85


def test_a_growing_curriculum_goes_on_drawing_all_that_it_allows():
    stage = towers.Stage("a", batch_size=20, sampler=lambda s, now: np.arange(1000) < 2 * now.step)
    sampler = Sampler(ArraySource({"x": np.zeros(1000)}), stage, seed=0)
    draws = (sampler.draw(step, np.arange(20), Moment(step=step + 1)) for step in range(250, 500))
    assert len(np.unique([each.indices for each in draws])) > 850


def test_a_sampler_sees_the_losses_of_the_last_renewal(tmp_path):
    shown = {}

    def sampler(source, now):
        if len(source) == len(POINTS["y"]):
            shown[now.step] = now.losses
        return hardest(source, now)

    index, own = watched(tmp_path, "index", "own", sampler=sampler, losses_every=3, accumulate=2)
    last = np.full(len(POINTS["y"]), np.nan, "f")
    for step in range(8):
        if step % 3 == 0:
            wanted = last.copy()
        np.testing.assert_array_equal(shown[step + 1], wanted)
        last[index[step]] = own[step]


def test_a_hook_steers_from_the_next_step_on(tmp_path):
    [tags] = watched(tmp_path, "tag", augment=[tagged], hooks=[steer])
    assert tags[:, 0].tolist() == [[1, 0], [2, 0], [3, 0], [4, 3], [5, 3], [6, 3], [7, 6], [8, 6]]


def test_a_steered_and_mined_run_is_the_same_on_other_towers_and_after_resuming(tmp_path):
    settings = {"sampler": hardest, "losses_every": 3, "augment": [tagged], "shards": 3}
    whole = train(tmp_path / "whole", hooks=[steer], **settings)
    train(tmp_path / "parts", hooks=[steer, stop_at(4)], num_gpus=3, **settings)
    assert_same_bits(train(tmp_path / "parts", hooks=[steer], num_gpus=2, **settings), whole)


def test_a_sampler_that_has_changed_is_refused(tmp_path):
    train(tmp_path, sampler=lambda source, now: np.ones(len(source)), hooks=[stop_at(2)])
    with pytest.raises(UserError, match="the sampler of stage train"):
        train(tmp_path, sampler=lambda source, now: np.arange(len(source)))


@pytest.mark.parametrize(
    "settings, words",
    [
        ({"sampler": lambda source, now: [1, 2]}, "each of the 23 samples"),
        ({"sampler": lambda source, now: now.losses, "losses_every": 2}, "NaN at first"),
        ({"sampler": hardest}, "losses_every"),
        ({"sampler": lambda source, now: [source.labels < 0, source.labels > 0]}, "pool 2"),
        ({"augment": [tagged], "views": 1}, "views=0"),
        ({"augment": [lambda s, rng: s | {"more": np.ones(rng.integers(1, 4))}]}, "same keys"),
        ({"augment": [lambda s, rng: s | {"index": 1}]}, "reserved"),
        ({"hooks": [lambda step: step.steer(what=tf)]}, "step.steer"),
    ],
)
def test_mistakes_are_named(settings, words, tmp_path):
    with pytest.raises(UserError, match=words):
        train(tmp_path, **settings)
