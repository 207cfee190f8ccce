"""Imported weights give the logits that PyTorch computes from the same file."""

import numpy as np
import pytest

from tests.models import timm_layouts
from tests.models.harness import features, predict, random_batch
from towers.models.resnet import ResNet18, ResNet34, ResNet50
from towers.models.vgg import VGG16

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def torch():
    pytest.importorskip("safetensors")
    return pytest.importorskip("torch")


def resnet_logits(functional, tensors, x):
    def conv_norm(x, conv, norm, stride=1):
        kernel = tensors[f"{conv}.weight"]
        x = functional.conv2d(x, kernel, stride=stride, padding=kernel.shape[-1] // 2)
        kinds = ("running_mean", "running_var", "weight", "bias")
        return functional.batch_norm(x, *(tensors[f"{norm}.{kind}"] for kind in kinds))

    x = functional.max_pool2d(conv_norm(x, "conv1", "bn1", 2).relu(), 3, 2, padding=1)
    for block in sorted({key[:8] for key in tensors if key.startswith("layer")}):
        stride = 2 if block in ("layer2.0", "layer3.0", "layer4.0") else 1
        strides = (1, stride, 1) if f"{block}.conv3.weight" in tensors else (stride, 1)
        y = x
        for n, step in enumerate(strides, 1):
            y = conv_norm(y.relu() if n > 1 else y, f"{block}.conv{n}", f"{block}.bn{n}", step)
        if f"{block}.downsample.0.weight" in tensors:
            x = conv_norm(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = (x + y).relu()
    return functional.linear(x.mean((2, 3)), tensors["fc.weight"], tensors["fc.bias"])


def vgg_logits(functional, tensors, x):
    def conv(x, name, padding=0):
        kernel, bias = tensors[f"{name}.weight"], tensors[f"{name}.bias"]
        return functional.conv2d(x, kernel, bias, padding=padding).relu()

    for number in range(31):
        if f"features.{number}.weight" in tensors:
            x = conv(x, f"features.{number}", padding=1)
        elif number in (4, 9, 16, 23, 30):
            x = functional.max_pool2d(x, 2)
    x = functional.adaptive_avg_pool2d(x, [max(7, side) for side in x.shape[2:]])
    x = conv(conv(x, "pre_logits.fc1"), "pre_logits.fc2")
    return functional.linear(x.mean((2, 3)), tensors["head.fc.weight"], tensors["head.fc.bias"])


def dinov2_tokens(torch, tensors, x):
    functional = torch.nn.functional

    def pair(name):
        return tensors[f"{name}.weight"], tensors[f"{name}.bias"]

    x = functional.conv2d(x, *pair("embeddings.patch_embeddings.projection"), stride=14)
    count, width, *grid = x.shape
    first, rest = tensors["embeddings.position_embeddings"].split([1, 37 * 37], 1)
    rest = rest.reshape(1, 37, 37, width).permute(0, 3, 1, 2)
    x = (x + functional.interpolate(rest, grid, mode="bicubic")).flatten(2).transpose(1, 2)
    x = torch.cat([(tensors["embeddings.cls_token"] + first).expand(count, -1, -1), x], 1)
    for number in range(sum(key.endswith("mlp.fc1.bias") for key in tensors)):
        block = f"encoder.layer.{number}"
        y = functional.layer_norm(x, [width], *pair(f"{block}.norm1"), 1e-6)
        heads = (
            functional.linear(y, *pair(f"{block}.attention.attention.{name}"))
            .unflatten(2, (-1, 64))
            .transpose(1, 2)
            for name in ("query", "key", "value")
        )
        y = functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
        y = functional.linear(y, *pair(f"{block}.attention.output.dense"))
        x = x + y * tensors[f"{block}.layer_scale1.lambda1"]
        y = functional.layer_norm(x, [width], *pair(f"{block}.norm2"), 1e-6)
        y = functional.gelu(functional.linear(y, *pair(f"{block}.mlp.fc1")))
        y = functional.linear(y, *pair(f"{block}.mlp.fc2"))
        x = x + y * tensors[f"{block}.layer_scale2.lambda1"]
        yield functional.layer_norm(x[:, 1:], [width], eps=1e-6).unflatten(1, grid).numpy()


@pytest.mark.parametrize("shape", [(224, 224, 3), (56, 602, 1)])
def test_dinov2_gives_the_tokens_of_its_published_weights(torch, shape):
    from safetensors.torch import load_file

    name = "facebook/dinov2-small"
    try:
        path = pytest.importorskip("huggingface_hub").hf_hub_download(name, "model.safetensors")
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")
    images = random_batch(2, shape)["image"]
    expected = list(dinov2_tokens(torch, load_file(path), standardized(torch, images)))[2::3]
    found = features(name, images)
    for number, tokens in enumerate(expected):  # They are rounded to float16.
        np.testing.assert_allclose(
            found[f"dinov2/block{3 * number + 3}"], tokens, rtol=1e-3, atol=1e-3
        )


def standardized(torch, images):
    images = torch.from_numpy(images).permute(0, 3, 1, 2).expand(-1, 3, -1, -1) / 255
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    return (images - mean) / std


def assert_same_logits(torch, model, path, shape):
    from safetensors.torch import load_file

    batch = random_batch(2, shape)
    images = standardized(torch, batch["image"])
    forward = vgg_logits if isinstance(model, VGG16) else resnet_logits
    expected = forward(torch.nn.functional, load_file(path), images).numpy()
    result = predict(model, batch, model.initial_weights(), classes=expected.shape[1])
    difference = np.abs(result["predictions"]["logits"] - expected).max()
    print(f"The logits differ by at most {difference:.1e}.")
    assert difference < 1e-3
    assert np.abs(expected[0] - expected[1]).max() > 1e-2, "The image must reach the logits."


@pytest.mark.parametrize(
    ("cls", "name", "shape"),
    [
        (ResNet18, "timm/resnet18.a1_in1k", (224, 224, 3)),
        (ResNet18, "timm/resnet18.a1_in1k", (97, 130, 1)),
        (ResNet50, "timm/resnet50.a1_in1k", (224, 224, 3)),
    ],
)
def test_published_weights(torch, cls, name, shape):
    try:
        path = pytest.importorskip("huggingface_hub").hf_hub_download(name, "model.safetensors")
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")
    assert_same_logits(torch, cls(pretrained=name), path, shape)


@pytest.mark.parametrize(
    ("cls", "width", "shape"),
    [
        (ResNet34, 8, (64, 75, 3)),
        (ResNet50, 8, (64, 75, 3)),
        (VGG16, 64, (224, 224, 3)),
        (VGG16, 4, (100, 270, 3)),  # One side of its features is below 7, and one above.
    ],
)
def test_random_weights(torch, cls, width, shape, tmp_path):
    from safetensors.numpy import save_file

    path = tmp_path / "weights.safetensors"
    if cls is VGG16:
        save_file(timm_layouts.vgg16(width), path)
    else:
        save_file(timm_layouts.resnet((3, 4, 6, 3), cls is ResNet50, width), path)
    assert_same_logits(torch, cls(width=width, pretrained=path), path, shape)
    path.unlink()  # Half a gigabyte for VGG16, and pytest keeps the folders of recent runs.
