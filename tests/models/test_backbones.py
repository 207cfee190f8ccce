"""Several frozen nets side by side, on tiny ones of random weights."""

import numpy as np
import pytest

from tests.models import timm_layouts
from tests.models.harness import features
from towers import UserError
from towers.data.geometry.resizing import mirror_to
from towers.models.backbones import dinov2
from towers.models.patchcore import PatchCore
from towers.models.resnet import ResNet34
from towers.models.segdecnet import SegDecNet

save_file = pytest.importorskip("safetensors.numpy").save_file


def noise(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def test_auto_is_stored_by_name_and_downloads_nothing(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    for model in (SegDecNet(pretrained="auto"), PatchCore()):
        assert model.options["pretrained"] == "timm/resnet18.a1_in1k,facebook/dinov2-small"
        assert model.options["backbones"] == ("resnet-18x64", "dinov2-12x384")
    assert ResNet34(pretrained="auto").options["pretrained"] == "timm/resnet34.a1_in1k"


@pytest.mark.parametrize(
    "depths, bottleneck, layout",
    [((2, 2, 2, 2), False, "18x4"), ((3, 4, 6, 3), False, "34x4"), ((3, 4, 6, 3), True, "50x4")],
)
def test_the_weights_tell_which_nets_they_are(depths, bottleneck, layout, tmp_path):
    names = (
        timm_layouts.dinov2_file(tmp_path),
        timm_layouts.resnet_file(tmp_path, depths, bottleneck),
    )
    assert SegDecNet(pretrained=", ".join(names)).backbones == ("dinov2-4x64", f"resnet-{layout}")


def test_weights_that_cannot_be_meant_are_refused(tmp_path):
    registers = timm_layouts.dinov2() | {"embeddings.register_tokens": np.zeros((1, 4, 64))}
    save_file(registers, path := tmp_path / "registers.safetensors")
    with pytest.raises(UserError, match="without registers"):
        SegDecNet(pretrained=str(path))
    for names in ("auto,", "a,a", "auto,facebook/dinov2-small"):
        with pytest.raises(UserError, match="different names"):
            PatchCore(pretrained=names)
    other = SegDecNet(pretrained=timm_layouts.dinov2_file(tmp_path), backbones=("resnet-18x4",))
    with pytest.raises(UserError, match="other nets"):
        other.initial_weights()


def test_a_picture_has_the_same_features_alone_padded_and_on_any_towers(tmp_path):
    nets, images = timm_layouts.joined_files(tmp_path), noise(3, 72, 64, 3)
    images[1] = mirror_to(small := images[1, :36, :32].copy(), (72, 64))
    padding = np.zeros((3, 72, 64), np.uint8)
    padding[1, 36:], padding[1, :, 32:] = 1, 1
    one, three = (features(nets, images, padding, towers) for towers in (1, 3))
    for name, alone in features(nets, small[None]).items():
        np.testing.assert_array_equal(one[name], three[name])
        height, width = alone.shape[1:3]
        assert alone.std() > 0.1 and not one[name][1, height:].any()
        np.testing.assert_allclose(one[name][1, :height, :width], alone[0], rtol=1e-3, atol=1e-4)


def test_a_long_strip_is_seen_in_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr(dinov2, "_WIDEST", 3)
    net, image = timm_layouts.dinov2_file(tmp_path), noise(1, 56, 126, 1)
    whole = features(net, image)["dinov2/block4"]
    piece = features(net, image[:, 28:, 42:84])["dinov2/block4"]
    np.testing.assert_allclose(whole[:, 2:, 3:6], piece, atol=1e-5)
