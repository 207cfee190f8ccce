import http.server
import json
import pickle
import shutil
import subprocess
import sys
import threading

import ml_dtypes
import numpy as np
import pytest

import towers
from tests.models import timm_layouts
from tests.models.harness import plan_for, predict, random_batch
from towers import UserError
from towers.engine.sessions import TrainEngine
from towers.models.resnet import ResNet18, ResNet34
from towers.models.timm_weights import read_timm_weights
from towers.models.vgg import VGG16

save_file = pytest.importorskip("safetensors.numpy").save_file
TENSORS = timm_layouts.resnet((2, 2, 2, 2), width=2, classes=3)


def saved(tensors, folder):
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    return str(folder / "model.safetensors")


def test_names_and_axes_become_slims(tmp_path):
    weights = read_timm_weights(saved(TENSORS, tmp_path))
    kernel = weights["layer2/0/conv1/weights"]
    assert kernel.shape == (3, 3, 2, 4)
    assert kernel[0, 2, 1, 3] == TENSORS["layer2.0.conv1.weight"][3, 1, 0, 2]
    np.testing.assert_array_equal(weights["fc/weights"], TENSORS["fc.weight"].T)
    for ours, theirs in {
        "fc/biases": "fc.bias",
        "layer2/0/downsample/1/gamma": "layer2.0.downsample.1.weight",
        "bn1/beta": "bn1.bias",
        "bn1/moving_mean": "bn1.running_mean",
        "bn1/moving_variance": "bn1.running_var",
    }.items():
        np.testing.assert_array_equal(weights[ours], TENSORS[theirs])


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_precision_files_are_read(dtype, tmp_path):
    weights = read_timm_weights(saved({"fc.bias": np.array([0.5, -3], dtype)}, tmp_path))
    assert np.asarray(weights["fc/biases"], np.float32).tolist() == [0.5, -3]


def test_a_folders_config_gives_the_input_scaling(tmp_path):
    saved(TENSORS, tmp_path)
    model, batch = ResNet18(width=2, pretrained=tmp_path), random_batch(2, (32, 32, 1))
    assert model.initial_weights()["input/std"].tolist() == [0.229, 0.224, 0.225]

    logits = []
    for image, mean, std in ((batch["image"] // 2, 0.25, 0.1), (batch["image"] // 2 * 2, 0.5, 0.2)):
        config = {"pretrained_cfg": {"mean": [mean] * 3, "std": [std] * 3}}
        (tmp_path / "config.json").write_text(json.dumps(config))
        result = predict(model, batch | {"image": image}, model.initial_weights())
        logits.append(result["predictions"]["logits"])
    np.testing.assert_allclose(*logits, rtol=1e-4)

    (tmp_path / "config.json").write_text("{")
    with pytest.raises(UserError, match=r"input scaling from .*config\.json"):
        model.initial_weights()


@pytest.mark.parametrize(
    ("cls", "width", "depths", "message"),
    [
        (ResNet34, 2, (2, 2, 2, 2), "layer1/2/conv1/weights is absent there"),
        (ResNet18, 2, (3, 4, 6, 3), "layer1/2/.* absent in the model"),
        (ResNet18, 4, (2, 2, 2, 2), r"conv1/weights is \(7, 7, 3, 2\) there"),
    ],
)
def test_weights_of_another_net_are_refused(cls, width, depths, message, tmp_path):
    path = saved(timm_layouts.resnet(depths, width=2), tmp_path)
    with pytest.raises(UserError, match=message):
        cls(width=width, pretrained=path).initial_weights()


def test_pickles_and_missing_files_are_refused(tmp_path):
    path = tmp_path / "resnet.pth"
    with pytest.raises(UserError, match="There is no weights file"):
        read_timm_weights(str(path))
    path.write_bytes(pickle.dumps(TENSORS))
    with pytest.raises(UserError, match="not a readable safetensors file"):
        read_timm_weights(str(path))


class Hub(http.server.BaseHTTPRequestHandler):
    """Serves one model. As a proxy, it refuses all."""

    def do_HEAD(self):
        name, _, file = self.path.partition("/resolve/main/")
        body = (self.server.folder / file).read_bytes() if name == "/timm/tiny.in1k" else b""
        self.send_response(200 if body else 404)
        self.send_header("X-Repo-Commit", "1" * 40)
        self.send_header("ETag", file.encode().hex())
        self.send_header("Content-Length", len(body))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_CONNECT(self):
        self.send_error(403)


ASKING = """
from towers import UserError
from towers.models.timm_weights import read_timm_weights

print("conv1/weights" in read_timm_weights("timm/tiny.in1k"))
try:
    read_timm_weights("timm/other")
except UserError as error:
    print(error)
"""


@pytest.mark.slow
def test_a_name_is_asked_of_the_hub_and_a_refusing_proxy_leaves_the_cache_and_advice(tmp_path):
    pytest.importorskip("huggingface_hub")
    saved(TENSORS, tmp_path)
    (tmp_path / "config.json").write_text("{}")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, address = tmp_path, f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        answers = [
            subprocess.check_output(
                [sys.executable, "-c", ASKING], env={"HF_HOME": tmp_path / "hub"} | way, text=True
            )
            for way in (
                {"HF_ENDPOINT": f"http://{address}"},
                {"HF_ENDPOINT": f"https://{address}", "https_proxy": f"http://{address}"},
            )
        ]
        server.shutdown()
    for answer in answers:
        assert answer.startswith("True\n") and "'timm/other' from Hugging Face" in answer
        assert "a local safetensors file" in answer
    assert "ProxyError" in answers[1]


def test_a_missing_extra_names_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "safetensors.numpy", None)
    with pytest.raises(UserError, match=r'pip install "\.\[pretrained\]"'):
        read_timm_weights("timm/resnet18.a1_in1k")


@pytest.mark.parametrize(
    ("cls", "stage", "trained"),
    [
        pytest.param(ResNet18, 0, ("fc/",), marks=pytest.mark.slow),
        (ResNet18, 1, ("fc/", "layer4/")),
        (VGG16, 0, ("head/",)),
        (VGG16, 1, ("head/", "pre_logits/", "features/24/", "features/26/", "features/28/")),
    ],
)
def test_a_stage_changes_its_own_layers_and_can_reuse_the_rest(cls, stage, trained, tmp_path):
    tensors = TENSORS if cls is ResNet18 else timm_layouts.vgg16(width=2, classes=3)
    model, batch = cls(width=2, pretrained=saved(tensors, tmp_path)), random_batch(4, (32, 32, 3))
    start = {name: value.astype(np.float32) for name, value in model.initial_weights().items()}
    with TrainEngine(plan_for(model, batch, stage), start) as engine:
        features = engine.reusables(batch)
        assert engine.step(batch, rate=1e-2).applied
        state, later = engine.state(), engine.reusables(batch | {"key": batch["key"] + 9})
    changed = {name for name in start if (state[name] != start[name]).any()}
    assert changed == {name for name in start if name.startswith(trained)}
    assert len(features) == 1
    np.testing.assert_array_equal(later[0], features[0])


@pytest.mark.slow
def test_a_fine_tuned_run_outlives_its_weights_file(tmp_path):
    batch, run = random_batch(16, (32, 32, 1), classes=2), tmp_path / "run"
    data, path = (batch["image"], batch["label"]), saved(TENSORS, tmp_path / "weights")
    common = {"model_dir": run, "device": "cpu", "val_fraction": 0}
    options = {"pretrained": path, "set": {"width": 2}, "image_size": 32, "batch_size": 8}
    first = towers.train("resnet18", data, train_steps=2, **options, **common)
    assert list(first["stages"]) == ["head", "last_block"]

    shutil.rmtree(tmp_path / "weights")
    resumed = towers.train("resnet18", data, stage="last_block", train_steps=3, **common)
    assert resumed["stages"]["last_block"]["step"] == 3
    assert towers.evaluate(run, data, device="cpu")["samples"] == 16
