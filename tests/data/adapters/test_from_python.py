"""Each form of data trains as the same arrays do."""

import itertools

import numpy as np
import pytest
import tensorflow as tf

import towers
from tests.own_kit import POINTS, Line, assert_same_bits, stop_at, train
from towers import UserError
from towers.data.adapters.from_python import as_source

ROWS = [{name: rows[index] for name, rows in POINTS.items()} for index in range(23)]
IMAGES = np.random.default_rng(0).integers(0, 256, (6, 8, 9, 3), np.uint8)
LABELS = np.arange(6) % 3


class Items:
    def __init__(self, get, length):
        self.get, self.length = get, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.get(index)


def slices(data=POINTS):
    return tf.data.Dataset.from_tensor_slices(data)


@pytest.fixture(scope="module")
def from_arrays(tmp_path_factory):
    return train(tmp_path_factory.mktemp("run"), val_fraction=0.2)


@pytest.mark.parametrize(
    "make",
    [lambda: ROWS, lambda: Items(ROWS.__getitem__, 23), lambda: slices().filter(lambda _: True)],
)
def test_it_trains_as_arrays_do(make, from_arrays, tmp_path):
    assert_same_bits(train(tmp_path, data=make(), val_fraction=0.2), from_arrays)
    scores = (towers.evaluate(tmp_path, data, model=Line)["loss"] for data in (make(), POINTS))
    assert next(scores) == next(scores)


@pytest.mark.parametrize(
    "make",
    [
        lambda: slices((IMAGES, LABELS)),
        lambda: Items(lambda i: (np.moveaxis(IMAGES[i], 2, 0), int(LABELS[i])), 6),
    ],
)
def test_pairs_are_named_and_counted_as_arrays_are(make):
    source = as_source(make())
    assert source.labels.tolist() == LABELS.tolist()
    assert source.get(4).keys() == {"image"} and (source.get(4)["image"] == IMAGES[4]).all()


@pytest.mark.slow
def test_a_pytorch_data_set():
    torch = pytest.importorskip("torch")
    tensors = torch.from_numpy(IMAGES).permute(0, 3, 1, 2), torch.from_numpy(LABELS)
    source = as_source(torch.utils.data.TensorDataset(*tensors))
    assert source.labels.tolist() == LABELS.tolist() and (source.get(1)["image"] == IMAGES[1]).all()


def test_a_shuffled_data_set_resumes_bit_for_bit(tmp_path):
    shuffled = slices().shuffle(23, seed=0)
    train(tmp_path / "stopped", data=shuffled, hooks=stop_at(3))
    assert_same_bits(*(train(tmp_path / name, data=shuffled) for name in ("stopped", "whole")))


def test_an_endless_one_is_the_same_on_any_towers_and_resumes(tmp_path, capsys):
    counting = tf.data.Dataset.counter().map(
        lambda n: {"x": tf.zeros(3), "y": tf.cast(n, "float32")}
    )
    steps, settings = [], {"data": counting, "learning_rate": 1e-30}
    train(tmp_path, hooks=[steps.append, stop_at(3)], num_gpus=3, **settings)
    train(tmp_path, hooks=steps.append, num_gpus=2, **settings)
    wanted = (np.arange(40).reshape(8, 5) ** 2).mean(1)
    assert [step.losses["loss"] for step in steps] == pytest.approx(wanted)
    assert "takes its samples as they come" in capsys.readouterr().err


def test_a_random_one_is_drawn_anew_in_each_epoch(tmp_path):
    def draw():
        yield from ({"x": np.zeros(3), "y": next(numbers)} for _ in range(5))

    numbers, steps = itertools.count(), []
    signature = {"x": tf.TensorSpec([3]), "y": tf.TensorSpec([])}
    data = tf.data.Dataset.from_generator(draw, output_signature=signature)
    train(tmp_path, data=data, epochs=3, learning_rate=1e-30, hooks=steps.append)
    assert len(steps) == len({step.losses["loss"] for step in steps}) == 3


def test_items_that_are_random_are_pointed_out():
    rng = np.random.default_rng(0)
    assert "random by itself" in as_source(Items(lambda _: {"x": rng.random(2)}, 3)).notes[0]


@pytest.mark.parametrize(
    ("make", "settings", "words"),
    [
        (lambda: slices().batch(4, drop_remainder=True).prefetch(1), {}, "is batched"),
        (lambda: slices().repeat(), {"epochs": 1}, "Give train_steps"),
        (lambda: slices().repeat(), {"balance": True}, "picks its samples"),
        (lambda: POINTS, {"val_data": slices().repeat()}, r"\.take\(N\)"),
        (lambda: [(1, 2, 3)] * 4, {}, r"must be \(input, target\)"),
        (lambda: {"x": [[1.0, 2.0], [3.0]], "y": [1.0, 2.0]}, {}, "Pad them"),
        (lambda: [*ROWS, {"x": np.ones(4, "f"), "y": np.float32(1)}], {}, "Pad the others"),
        (lambda: ROWS, {"val_data": [{"x": np.ones(4, "f"), "y": np.float32(1)}]}, "pad samples"),
    ],
)
def test_mistakes_are_named(make, settings, words, tmp_path):
    with pytest.raises(UserError, match=words):
        train(tmp_path, data=make(), **settings)


def test_unbatching_makes_samples_again():
    assert len(as_source(slices().batch(4).unbatch())) == 23


def test_other_arrays_follow_an_image_whose_channels_are_first():
    planes = np.moveaxis(IMAGES[0], 2, 0)
    sample = as_source([{"image": planes, "depth": planes[:1], "mask": planes[:1]}]).get(0)
    assert [values.shape for values in sample.values()] == [(8, 9, 3), (8, 9, 1), (8, 9)]


@pytest.mark.parametrize("make", [slices, lambda pair: pair])
def test_a_dictionary_of_inputs_takes_its_label_in(make):
    source = as_source(make(({"a": IMAGES, "b": LABELS / 2}, LABELS)))
    assert source.get(0).keys() == {"a", "b"} and source.labels.tolist() == LABELS.tolist()
