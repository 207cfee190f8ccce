"""Every built-in model on real files of their own size, by each of the four ways to predict."""

import csv
import json
import subprocess
import sys
import zipfile

import cv2
import numpy as np
import pytest

from tests.serving_kit import ask, b64, drawn_run, server_thread
from towers.cli.main import main
from towers.exporting.export import export_run
from towers.models import BUILT_IN

pytestmark = [pytest.mark.slow, pytest.mark.real_data]

FLOWERS = ("flowers.zip", (64, 96, 3), 5)
# The files, the model's input, its classes, and options that keep it small.
CASES = {
    "segdecnet": ("KolektorSDD.zip", (640, 256, 1), 2, {"width": 4, "features": 32}),
    "unet": ("people.zip", (96, 128, 3), 3, {"widths": (4, 4, 8)}),
    "convnet": (*FLOWERS, {}),
    **dict.fromkeys(("vgg16", "resnet18", "resnet34", "resnet50"), (*FLOWERS, {"width": 4})),
}
STRANGER = """
import json, sys
sys.modules["towers"] = sys.modules["tf_slim"] = None
import tensorflow as tf
for line in sys.stdin:
    version, *paths = json.loads(line)
    model = tf.saved_model.load(version)
    files = tf.stack([tf.io.read_file(path) for path in paths])
    outputs = model.signatures["serving_default"](image_bytes=files)
    print(json.dumps({k: v.numpy().tolist() for k, v in outputs.items()}, default=bytes.decode))
"""


@pytest.fixture(scope="module")
def stranger():
    """A process that cannot import this package."""
    command = [sys.executable, "-Iu", "-c", STRANGER]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as it:

        def run(version, paths):
            print(json.dumps([version, *map(str, paths)]), file=it.stdin, flush=True)
            return json.loads(it.stdout.readline())

        yield run


def by_onnx(version, paths):
    """As a client that resizes by the model's own metadata."""
    session = pytest.importorskip("onnxruntime").InferenceSession(f"{version}/model.onnx")
    about = {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}
    height, width, channels = (about["preprocessing"][k] for k in ("height", "width", "channels"))
    images = []
    for path in paths:
        image = cv2.imread(path, cv2.IMREAD_COLOR_RGB)
        image = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) if channels == 1 else image
        shrunk = (min(width, image.shape[1]), min(height, image.shape[0]))
        image = cv2.resize(image.astype("float32"), shrunk, interpolation=cv2.INTER_AREA)
        images.append(cv2.resize(image, (width, height)).round().reshape(height, width, channels))
    results = session.run(None, {"image": np.array(images, "uint8")})
    return dict(zip((output.name for output in session.get_outputs()), results, strict=True)), about


def as_columns(outputs, labels):
    """The numbers of predictions.csv, from an export's outputs."""
    if "score" in outputs:
        return {"score": outputs["score"]}
    if "probabilities" in outputs:
        columns = np.transpose(outputs["probabilities"])
        return {f"probability_{label}": p for label, p in zip(labels, columns, strict=True)}
    masks = np.array(outputs["mask"])
    return {f"share_{label}": (masks == i).mean((1, 2)) for i, label in enumerate(labels)}


# A random memory tells no files apart, so test_one_predictor.py exports a fitted one.
@pytest.mark.parametrize("model", [name for name in BUILT_IN if name != "patchcore"])
def test_all_ways_agree(model, real_data, stranger, tmp_path):
    pytest.importorskip("tf2onnx"), pytest.importorskip("uvicorn")
    archive, shape, classes, options = CASES[model]
    with zipfile.ZipFile(real_data / archive) as files:
        names = sorted(name for name in files.namelist() if name.endswith(".jpg"))
        paths = [tmp_path / f"{index}.jpg" for index in range(8)]
        for path, name in zip(paths, names[:: len(names) // 8], strict=False):
            path.write_bytes(files.read(name))
    labels = np.arange(20) % classes
    data = {"image": np.zeros((20, *shape), "uint8"), "label": labels}
    if model == "segdecnet":  # It judges only pictures of the size that it was trained on.
        data["image"] = np.zeros((20, 1260, 500, 1), "uint8")
    if model == "unet":
        data = {"image": data["image"], "mask": np.broadcast_to(labels, (*shape[1::-1], 20)).T}
    settings = {"set": options, "image_size": shape[:2], "calibration": {"threshold": 0.25}}
    run = drawn_run(tmp_path / "run", model, data, **settings)

    flags = [f"--model_dir={run}", f"--output_dir={tmp_path}/out", "--device=cpu", "--batch_size=3"]
    assert main(["predict", *map(str, paths), *flags]) == 0
    with open(tmp_path / "out/predictions.csv", encoding="utf-8-sig") as table:
        rows = list(csv.DictReader(table))
    saved = stranger(export_run(run, str(tmp_path / "saved"))["path"], paths)
    onnx, about = by_onnx(export_run(run, str(tmp_path / "onnx"), format="onnx")["path"], paths)
    with server_thread(tmp_path / "saved") as url:
        body = {"inputs": [b64(path.read_bytes()) for path in paths]}
        served = ask(url, f"/v1/models/{model}:predict", body)[1]["outputs"]
    served = served if isinstance(served, dict) else {"mask": served}

    for way, outputs in {"SavedModel": saved, "ONNX": onnx, "server": served}.items():
        columns = as_columns(outputs, about["labels"])
        expected = np.array([[float(row[name]) for row in rows] for name in columns])
        gap = np.abs(np.array(list(columns.values())) - expected).max()
        print(f"{model}, {way}: {gap:.1e} from towers predict")
        assert gap < 1e-3
        assert np.ptp(expected, axis=1).max() > 3e-3, "The files must be told apart."
        if "labels" in outputs:
            assert list(outputs["labels"]) == [row["verdict"] for row in rows]
        if "verdict" in outputs:
            assert list(outputs["verdict"]) == list(expected[0] >= about["threshold"])
        if "mask" in outputs:
            assert np.abs(np.subtract(outputs["mask"], saved["mask"])).mean() < 1e-3
