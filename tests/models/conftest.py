import pytest

from towers.models.resnet import ResNet34, ResNet50


@pytest.fixture
def few_blocks(monkeypatch):
    """Each kind of block stays, and one repeats. Further ones only lengthen the graph."""
    for net in (ResNet34, ResNet50):
        monkeypatch.setattr(net, "depths", (1, 2, 1, 1))
