import numpy as np
import pytest

from towers.data.adapters.synthetic import synthetic_dataset


@pytest.mark.parametrize(
    ("kind", "shape"),
    [("defect", (128, 64, 1)), ("classification", (32, 32, 3)), ("segmentation", (64, 64, 3))],
)
def test_samples_repeat_and_splits_differ(kind, shape):
    dataset = synthetic_dataset(kind)
    image = dataset.train.get(7)["image"]
    assert (image.shape, image.dtype, dataset.synthetic) == (shape, np.uint8, True)
    np.testing.assert_array_equal(synthetic_dataset(kind).train.get(7)["image"], image)
    assert len({source.get(7)["image"].tobytes() for source in dataset.splits.values()}) == 3


def test_cracks_match_labels_and_brightness_does_not():
    source = synthetic_dataset("defect").train
    samples = [source.get(i) for i in range(len(source))]
    assert [sample["mask"].max() for sample in samples] == list(source.labels)
    means = np.array([sample["image"].mean() for sample in samples])
    assert 0.4 < np.mean(means[source.labels == 1, None] < means[source.labels == 0]) < 0.6


def test_scenes_hold_every_class():
    source = synthetic_dataset("segmentation").val
    assert set(np.unique([source.get(i)["mask"] for i in range(4)])) == {0, 1, 2}
